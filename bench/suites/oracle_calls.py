"""A Python oracle on two processes against one, and sparse vertices against dense ones."""

import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
from scipy.sparse import coo_array

import fysolve as fy
from bench.harness import Bench, Floats, make_check


def maximize_slowly(scores: Floats) -> Floats:
    """Return a vertex of the cube after 10 ms of CPU time, with the GIL held."""
    deadline = time.thread_time() + 0.01
    while time.thread_time() < deadline:
        sum(range(1000))
    return np.where(scores > 0, 1.0, 0.0)


def maximize_densely(scores: Floats) -> Floats:
    return np.eye(1, len(scores), int(scores.argmax()))[0]


def maximize_sparsely(scores: Floats) -> coo_array:
    return coo_array(([1.0], ([int(scores.argmax())],)), shape=scores.shape)


def run(bench: Bench) -> None:
    rng = np.random.default_rng(0)
    with bench.open_table("A 10 ms Python oracle", 1.7) as table, ProcessPoolExecutor(2) as pool:
        theta = rng.normal(size=(32, 20))
        oracle = fy.Oracle(maximize_slowly, 1, executor=pool)
        oracle(theta)  # starts the workers
        peers = {"one process": partial(fy.predict, theta, fy.Oracle(maximize_slowly, 1))}
        call = partial(fy.predict, theta, oracle)
        table.compare("32 instances on two processes", call, peers, make_check(1e-12))

    with bench.open_table("A Python oracle with sparse vertices") as table:
        theta = rng.normal(size=1_000_000) / 10
        peers = {"dense vertices": partial(fy.predict, theta, maximize_densely)}
        call = partial(fy.predict, theta, maximize_sparsely)
        table.compare("simplex, d = 1,000,000", call, peers, make_check(1e-12))
