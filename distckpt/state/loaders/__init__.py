"""Data loaders and their positions."""
