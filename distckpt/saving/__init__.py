"""The save pipeline and its stages."""
