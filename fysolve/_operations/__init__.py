"""Operations on NumPy arrays and their derivatives, shared by the PyTorch and JAX adapters."""
