"""The Triton back end of the fused linear and entmax loss."""

from fysolve.torch._backends.linear_loss import LinearLossBackend
from fysolve.torch._backends.triton.entmax_loss import (
    compute_entmax_loss,
    compute_sparse_entmax_loss,
)
from fysolve.torch._backends.triton.sparse_product import multiply_sparse

LINEAR_LOSS_BACKEND = LinearLossBackend(
    compute_entmax_loss,
    compute_sparse_entmax_loss,
    multiply_sparse,
    classes_per_slot=256,
    forward_chunk_size=2**27,
    backward_chunk_size=2**25,
)
