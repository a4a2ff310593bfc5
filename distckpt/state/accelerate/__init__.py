"""The Accelerator and what it prepares. Import this only once accelerate is imported."""
