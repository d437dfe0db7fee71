"""What FP8 costs a language model, by scheme and by layer."""
