"""Triton kernels. Nothing imports this package unless CUDA is in use."""
