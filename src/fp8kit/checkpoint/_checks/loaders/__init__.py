"""What each loader can load, one module each."""
