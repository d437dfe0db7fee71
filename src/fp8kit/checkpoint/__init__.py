"""FP8 checkpoints."""
