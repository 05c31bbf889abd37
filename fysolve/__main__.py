"""`python -m fysolve`: a demo and self-test, with exit status 1 if two solvers disagree."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import fysolve as fy
from fysolve.arrays import Floats
from fysolve.testing import compare

WORDS = ["time", "flies", "like", "an", "arrow"]
TAGS = ["NOUN", "VERB", "ADP", "DET"]
UNARY = [
    [2.0, 1.4, -3, -3],
    [1.5, 1.7, -3, -3],
    [-1, 1.5, 1.8, -3],
    [-3, -3, -3, 3],
    [3, 0, -3, -3],
]
TRANSITIONS = [[0.4, 0.6, 0.2, 0], [0.6, -1, 0.5, 0.7], [0.3, -1, -1, 0.7], [1, -np.inf, -1, -1]]

TASKS = ["build", "test", "docs", "ship"]
ASSIGNMENT_SCORES = [[3.0, 2.6, 0, 1], [2.7, 3, 1, 0], [0, 1, 3, 2.4], [1, 0, 2.2, 3]]

# A gap of 1e-9 bounds the error by √(2e-9) if Ω is 1-strongly convex.
TOLERANCE = 5e-5


def select_top_two(scores: Floats) -> Floats:
    """Return the indicator of the two highest scores: an oracle in plain Python."""
    vertex = np.zeros_like(scores)
    vertex[np.argsort(scores)[-2:]] = 1
    return vertex


def print_structures(
    title: str, headers: list[str], label_names: list[str], solution: fy.Solution
) -> None:
    print(f"\n{title}: gap {solution.gap:.1e} after {solution.n_iter} oracle calls")
    print(f"  weight  {''.join(f'{header:<10}' for header in headers)}".rstrip())
    for weight, labels in zip(solution.weights, solution.structures):
        print(
            f"  {weight:6.3f}  {''.join(f'{label_names[label]:<10}' for label in labels)}".rstrip()
        )


def make_comparison_cases() -> dict[str, tuple[Any, Any, Any, Callable[[Any], Any]]]:
    normal = np.random.default_rng(0).standard_normal
    entmax, top_k = partial(fy.entmax, alpha=1.5), partial(fy.predict, oracle=fy.Budget(2, 2))
    sinkhorn = partial(fy.predict, oracle=fy.Birkhoff(), omega=fy.Shannon())
    return {
        "sparsemax, 1,000 classes": (normal(1000) / 10, fy.Simplex(), fy.SquaredL2(), fy.sparsemax),
        "1.5-entmax, 1,000 classes": (normal(1000), fy.Simplex(), fy.Tsallis(1.5), entmax),
        "softmax, 50 classes": (normal(50), fy.Simplex(), fy.Shannon(), fy.softmax),
        "Sinkhorn, 10 x 10": (normal((10, 10)), fy.Birkhoff(), fy.Shannon(), sinkhorn),
        "top 2 of 100, Python oracle": (normal(100) / 3, select_top_two, fy.SquaredL2(), top_k),
    }


def main() -> int:
    print(f"fysolve: CPU level {fy.cpu_level()}, threads: {fy.get_num_threads()}")
    tagging = fy.frank_wolfe((np.array(UNARY), np.array(TRANSITIONS)), fy.Chain())
    print_structures("Tagging, a sparse mixture of 1,024 sequences", WORDS, TAGS, tagging)
    workers = [f"worker {i + 1}" for i in range(len(ASSIGNMENT_SCORES))]
    assignment = fy.frank_wolfe(ASSIGNMENT_SCORES, fy.Birkhoff())
    print_structures("Assignment, a sparse mixture of 24 matchings", workers, TASKS, assignment)

    print(f"\n{'Frank-Wolfe and closed forms':<30}difference  calls  Frank-Wolfe  closed form")
    disagreements = []
    for name, arguments in make_comparison_cases().items():
        result = compare(*arguments)
        print(
            f"  {name:<28}{result.error:10.1e}{result.oracle_calls:7}"
            f"{result.frank_wolfe_seconds * 1e3:10.3f} ms"
            f"{result.closed_form_seconds * 1e3:10.3f} ms"
        )
        if not result.error <= TOLERANCE:
            disagreements.append(name)
    print(
        f"\nThe solvers disagree on: {'; '.join(disagreements)}"
        if disagreements
        else "\nAll agree."
    )
    return int(bool(disagreements))


if __name__ == "__main__":
    sys.exit(main())
