"""Read tensors as NumPy arrays, with no copy and no lasting effect on their storage."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from fysolve._operations.base import Array


class _Exporter:
    """Holds a DLPack capsule for NumPy. `Tensor.__dlpack__` takes three times as long."""

    __slots__ = ("capsule",)
    capsule: Any

    def __dlpack__(
        self, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        return self.capsule


def view_as_numpy(tensor: Tensor) -> Array:
    """Return a read-only view of a plain CPU tensor. Do not store it.

    `Tensor.numpy` makes a storage permanently non-resizable, and FSDP frees a parameter by
    resizing its storage. DLPack leaves the storage as it is.
    """
    exporter = _Exporter()
    exporter.capsule = to_dlpack(tensor)
    return np.from_dlpack(exporter)


def as_viewable(tensor: Tensor) -> Tensor:
    """Return `tensor` if `view_as_numpy` can read it, and else a copy on the CPU."""
    tensor = tensor.detach()  # unwraps a tensor that has outlived its `torch.func` transform
    # Forward mode's zeros have no memory, and DLPack would lose a pending negation.
    if tensor.is_cpu and tensor.data_ptr() and not tensor.is_neg():
        return tensor
    return tensor.to("cpu", copy=True).resolve_neg()
