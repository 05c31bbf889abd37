"""`LinearProgram`'s persistent models, under signals, threads and forks."""

import copy
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fysolve as fy

requires_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and pthread_kill")


def build_tied_program(name):
    """Return a small LP, a large LP or a MILP, with integer scores that tie many vertices."""
    rng = np.random.default_rng(0)
    row_count, column_count = (210, 30) if name == "large" else (4, 12)
    matrix = rng.integers(0, 4, (row_count, column_count))
    oracle = fy.LinearProgram((matrix, -np.inf, 7), (0, 1), name == "integer")
    scores = rng.integers(0, 2, (12, column_count)).astype(float)
    scores[::3, :2] = -np.inf
    return oracle, scores


def run_script(source):
    preamble = (
        "import os, sys, threading, fysolve as fy\n"
        "def solve_programs():\n"
        "    return [oracle([[3.0, 2, 2]] * 4).sum(axis=0).tolist() for oracle in oracles]\n"
        "fy.set_num_threads(2)\n"
        "oracles = [fy.LinearProgram(([[3, 2, 2]], 0, 4), (0, 1), code) for code in (0, 1)]\n"
    )
    command = [sys.executable, "-W", "ignore", "-c", preamble + source]
    return subprocess.check_output(command, text=True, timeout=120).strip()


@pytest.mark.parametrize("name", ["small", "large", "integer"])
def test_results_do_not_depend_on_earlier_calls_or_threads(name):
    oracle, scores = build_tied_program(name)
    expected = np.array([copy.deepcopy(oracle)(row) for row in scores])
    assert_array_equal(oracle(scores), expected)
    assert_array_equal(oracle(scores[::-1]), expected[::-1])
    with ThreadPoolExecutor(3) as executor:
        assert_array_equal(list(executor.map(oracle, scores)), expected)
    expected = [fy.predict(row, copy.deepcopy(oracle)) for row in scores[:2]]
    assert_array_equal(fy.predict(scores[1::-1], oracle)[::-1], expected)
    assert pickle.loads(pickle.dumps(oracle)) == oracle


@requires_posix
@pytest.mark.parametrize("exception", [TimeoutError, KeyboardInterrupt])
@pytest.mark.parametrize("batch_size", [1, 4])
def test_exception_from_signal_handler_stops_highs(exception, batch_size):
    def raise_exception(*_):
        raise exception

    # A market split problem, on which branch and bound takes hours.
    matrix = np.random.default_rng(0).integers(0, 100, (6, 50))
    totals = matrix.sum(axis=1) // 2
    oracle = fy.LinearProgram((np.c_[matrix, totals], totals, totals), (0, 1), 1)
    scores = np.r_[np.zeros(50), -1]
    previous_handler = signal.signal(signal.SIGUSR1, raise_exception)
    timer = threading.Timer(0.3, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    try:
        timer.start()
        with pytest.raises(exception):
            oracle(np.tile(scores, (batch_size, 1)))
    finally:
        timer.cancel()
        signal.signal(signal.SIGUSR1, previous_handler)
    for thread in threading.enumerate():
        if thread.name == "fysolve-highs":
            thread.join(30)
            assert not thread.is_alive()
    assert oracle(-scores)[-1] == 1


@requires_posix
def test_solve_after_fork():
    source = (
        "expected = solve_programs()\n"
        "oracles[0]([1.0, 1, 2]), oracles[1]([1.0, 1, 2])\n"
        "if os.fork() == 0:\n"
        "    print(solve_programs() == expected, flush=True)\n"
        "    os._exit(0)\n"
        "os.wait()"
    )
    assert run_script(source) == "True"


def test_solve_after_main_thread_ends():
    source = (
        "def run_worker():\n"
        "    threading.main_thread().join()\n"
        "    print([oracle([4.0, 2.5, 2]).tolist() for oracle in oracles])\n"
        "threading.Thread(target=run_worker).start()"
    )
    assert run_script(source) == "[[1.0, 0.5, 0.0], [0.0, 1.0, 1.0]]"


def test_highspy_is_imported_lazily():
    assert run_script("print('highspy' in sys.modules)") == "False"


def test_user_highs_model_keeps_its_thread_count():
    import highspy

    def solve_both():
        oracle, scores = build_tied_program("small")
        highs = highspy.Highs()
        highs.silent()
        highs.setOptionValue("threads", 2)
        highs.addVar(0, 1)
        expected = oracle(scores[0])
        assert highs.run() == highspy.HighsStatus.kOk
        assert_array_equal(copy.deepcopy(oracle)(scores[0]), expected)
        assert highs.run() == highspy.HighsStatus.kOk

    with ThreadPoolExecutor(1) as executor:
        executor.submit(solve_both).result()
