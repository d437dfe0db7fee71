"""What tests share: oracles, inputs, and ways to run the core out of process."""
