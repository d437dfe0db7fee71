"""What each tensor is to its model, and which ones to quantize."""
