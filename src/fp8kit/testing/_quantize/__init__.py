"""The audit of a quantizing kernel."""
