"""The GPU back end: Triton kernels for torch tensors. It loads with the first such tensor."""
