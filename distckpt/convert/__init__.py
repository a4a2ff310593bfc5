"""Moving checkpoints out to other formats, and in from them."""
