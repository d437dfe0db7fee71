"""The ways in which tools record FP8 weights and their scales, one module each."""
