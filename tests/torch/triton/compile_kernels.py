"""Compile the kernels for NVIDIA GPUs without one, and print their registers and stack frames.

Usage: python tests/torch/triton/compile_kernels.py CAPABILITY...
"""

import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from fysolve.torch._backends.triton import (
    chain,
    chain_vjp,
    entmax,
    entmax_loss,
    entmax_vjp,
    sparse_product,
)


class CompileOnlyDriver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability  # the key of Triton's cache of compiled kernels

    def get_current_stream(self, device):
        return None

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def compile_without_launch(kernel, grid):
    def compile_kernel(*arguments, **options):
        compiled = kernel.warmup(*arguments, grid=grid, **options)  # calls triton.compile
        with tempfile.NamedTemporaryFile() as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            usage = subprocess.check_output(command, text=True)
        print(compiled.name, *re.search(r"REG:(\d+) STACK:(\d+)", usage).groups(), flush=True)

    return compile_kernel


def call_every_kernel():
    def allocate(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    attention, logits = allocate(64, 16_384), allocate(64, 128_256)
    labels, indices = allocate(64, dtype=torch.int64), allocate(64, 500, dtype=torch.int32)
    entmax.compute_entmax(attention, 1.5)
    entmax_vjp.compute_entmax_vjp(logits, logits, 2.0)
    entmax_vjp.compute_entmax_alpha_vjp(allocate(64, 128), allocate(64, 128), allocate(64, 1))
    outputs = allocate(64, 500), indices, indices[:, 0]
    entmax_loss.compute_sparse_entmax_loss(logits, labels, 1.5, None, -100, 0.0, *outputs)
    sparse_product.multiply_sparse(labels, indices[0], indices[0].float(), allocate(64, 2048))
    scores, tags = (allocate(8, 512, 37), allocate(37, 37)), allocate(8, 512, dtype=torch.int64)
    chain.compute_best_tags(*scores, mask=tags.bool())
    chain.compute_gibbs_loss(*scores, tags, mask=tags.bool())
    chain_vjp.compute_gibbs_vjp((scores[0], allocate(8, 37, 37)), *scores)


if __name__ == "__main__":
    triton.JITFunction.__getitem__ = compile_without_launch
    for capability in sys.argv[1:]:
        triton.runtime.driver.set_active(CompileOnlyDriver(int(capability)))
        call_every_kernel()
