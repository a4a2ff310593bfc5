"""The load pipeline and its stages."""
