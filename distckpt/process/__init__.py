"""All that is process-wide: signals, threads, loader workers, the collector and XLA's runtime."""
