"""Solve and time a batch with lp-sparsemap, which needs Python 3.9 or older.

Usage: python lp_sparsemap.py PROBLEMS.npz RESULTS.npz
"""

import sys
import time
from typing import Any

import numpy as np
from lpsmap.ad3ext.sequence import PFactorSequence
from lpsmap.ad3ext.tree import PFactorTree
from lpsmap.ad3qp.factor_graph import PFactorGraph


def solve_factor(
    factor: Any, unary: np.ndarray, additional: np.ndarray
) -> tuple[np.ndarray, float]:
    graph = PFactorGraph()
    graph.declare_factor(factor, [graph.create_binary_variable() for _ in unary])
    factor.set_additional_log_potentials(additional)
    start = time.process_time()
    mu, _ = factor.solve_qp(unary, additional, max_iter=3000)
    return np.array(mu), time.process_time() - start


def solve_chain(unary: np.ndarray, transitions: np.ndarray) -> tuple[np.ndarray, float]:
    n, m = unary.shape
    factor = PFactorSequence()
    factor.initialize([m] * n)
    edges = np.broadcast_to(transitions, (n - 1, m, m)).ravel()
    mu, seconds = solve_factor(factor, unary.ravel(), edges.copy())
    return mu.reshape(n, m), seconds


def solve_tree(scores: np.ndarray) -> tuple[np.ndarray, float]:
    # Each word's heads are listed with the root first.
    n = len(scores)
    heads = np.array([[word, *np.delete(np.arange(n), word)] for word in range(n)])
    factor = PFactorTree()
    factor.initialize(False, False, n)  # not projective, and the root is not on the diagonal
    flat, seconds = solve_factor(factor, np.take_along_axis(scores, heads, 1).ravel(), np.zeros(0))
    mu = np.empty((n, n))
    np.put_along_axis(mu, heads, flat.reshape(n, n), 1)
    return mu, seconds


if __name__ == "__main__":
    problems = np.load(sys.argv[1])
    if "transitions" in problems:
        results = list(map(solve_chain, problems["scores"], problems["transitions"]))
    else:
        results = list(map(solve_tree, problems["scores"]))
    np.savez(sys.argv[2], mu=[mu for mu, _ in results], seconds=[t for _, t in results])
