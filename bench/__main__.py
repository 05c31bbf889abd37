"""Time fysolve against its peers or another build, on one thread unless a table says otherwise."""

import os

# Read by NumPy's BLAS, PyTorch, XLA and fysolve as they load.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_multi_thread_eigen=false")

import argparse
import importlib
import pkgutil
import sys
import time
from pathlib import Path

import fysolve as fy
from bench import suites
from bench.baseline import compare_builds
from bench.harness import Bench


def compare_peers(bench: Bench, names: list[str]) -> None:
    print("Columns: case, fysolve, the fastest peer, its time, the ratio.")
    for name in names:
        importlib.import_module(f"bench.suites.{name}").run(bench)
    print("\n| Work | Worst | Geometric mean | Best | Target |\n|---|---|---|---|---|")
    print("\n".join(table.format_summary() for table in bench.tables))


def main() -> None:
    names = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of: {', '.join(names)} (default: all)")
    parser.add_argument("--budget", type=float, default=0.15, help="seconds for each timing")
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time, not wall time")
    parser.add_argument(
        "--baseline",
        type=Path,
        metavar="DIR",
        help="compare with the build of fysolve in DIR instead of the peers",
    )
    options = parser.parse_args()
    if unknown := sorted(set(options.suites) - set(names)):
        parser.error(f"suites must be among {', '.join(names)}, got {', '.join(unknown)}")
    if options.baseline and not (options.baseline / "fysolve/__init__.py").is_file():
        parser.error(f"--baseline must contain a built fysolve package, got {options.baseline}")

    bench = Bench(time.process_time if options.cpu_time else time.perf_counter, options.budget)
    print(f"CPU level {fy.cpu_level()}.")
    is_success = True
    if options.baseline:
        is_success = compare_builds(bench, options.suites or names, options.baseline.resolve())
    else:
        compare_peers(bench, options.suites or names)
    print(f"\nMissing: {', '.join(sorted(bench.missing)) or 'nothing'}")
    sys.exit(0 if is_success else 1)


if __name__ == "__main__":
    main()
