"""Operations on CPU tensors, by the compiled kernels."""
