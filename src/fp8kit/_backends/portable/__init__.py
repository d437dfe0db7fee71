"""The contract in array-API operations on int32, for tracers and for devices without a kernel."""
