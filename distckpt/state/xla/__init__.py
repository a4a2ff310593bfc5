"""Tensors and wrappers on XLA. Import this only once torch_xla is imported."""
