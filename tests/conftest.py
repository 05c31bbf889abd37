import os
import shutil
import signal
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["JAX_NUM_CPU_DEVICES"] = "2"  # the sharding tests need a batch split across devices
if not shutil.which("nvidia-smi"):
    # Triton reads this when it is imported, which torch.compile may do before its tests run.
    os.environ.setdefault("TRITON_INTERPRET", "1")

# A shell starts a background job with SIGINT ignored, and the Ctrl-C tests need its handler.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data_directory():
    """The directory that holds the real data sets."""
    if "FYSOLVE_DATA" not in os.environ:
        pytest.skip("FYSOLVE_DATA is not set to the directory of the real data sets")
    return Path(os.environ["FYSOLVE_DATA"])
