"""Decisions as pure functions: what to keep and when to save."""
