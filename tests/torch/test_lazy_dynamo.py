"""Eager calls import neither Dynamo nor Triton, and a later import of Dynamo registers them."""

import subprocess
import sys

import pytest

pytest.importorskip("torch")

PROGRAM = """
import ctypes, importlib.util, sys
import torch
from scipy import LowLevelCallable
import fysolve as fy, fysolve.torch as fyt

x, y, crf = torch.eye(3, requires_grad=True), torch.arange(3), fyt.CRF(3)

def compute_loss(x):
    p = fyt.predict(fyt.entmax(x), fy.Birkhoff())
    return fyt.entmax_loss(p, y) + fyt.linear_entmax_loss(p, x, y) + crf(p, y) + crf.decode(p).sum()

expected = compute_loss(x)
expected.backward()
assert importlib.util.find_spec("torch._dynamo")
assert not {"triton", "torch._dynamo"} & set(sys.modules)
assert torch.compile(compute_loss, backend="eager", fullgraph=True)(x) == expected

# Dynamo inspects the callback in the caller's frame.
callback = LowLevelCallable(ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0))
scale = torch.compile(lambda x, item: x * (item is not None), backend="eager", fullgraph=True)
assert scale(x, callback).equal(x)
"""


def test_dynamo_is_imported_only_for_compilation():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, timeout=300)
