"""What things are, in plain Python: formats, casts, schemes and the exact reference."""
