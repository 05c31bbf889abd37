"""Triton kernels for CUDA tensors: tensors in and out, with no autograd and no argument checks.

Inputs are float32, float16 or bfloat16, and the arithmetic is float32. No function synchronizes
with the host, so an instance with invalid values gives NaN in place of an exception. Kernels are
launched on the current device and stream, and results are contiguous.
"""
