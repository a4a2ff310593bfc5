"""Glue for other libraries. Each module imports its own, so none is imported here."""
