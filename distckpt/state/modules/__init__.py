"""Modules, under any wrapper."""
