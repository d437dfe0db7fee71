"""Whether a checkpoint, or a plan for one, will load with the right values."""
