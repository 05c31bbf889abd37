import os
import subprocess
import sys
from pathlib import Path


def test_every_kernel_compiles_for_sm_80_and_sm_90_without_spills():
    root = Path(__file__).parents[3]
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(root)}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), "80", "90"]
    lines = subprocess.check_output(command, env=environment, text=True).splitlines()
    stack_sizes = [(name, int(stack_size)) for name, _, stack_size in map(str.split, lines)]

    sources = (root / "fysolve/torch/_backends/triton").glob("*.py")
    kernel_count = sum(source.read_text().count("_kernel(\n") for source in sources)
    assert len(dict(stack_sizes)) == kernel_count and len(stack_sizes) == 2 * kernel_count
    assert [entry for entry in stack_sizes if entry[1]] == []
