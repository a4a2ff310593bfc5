"""Checking, reading and importing other tools' checkpoints."""
