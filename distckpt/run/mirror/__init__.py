"""Keeping a second root up to date, in the background."""
