"""Time the same cases in two builds of fysolve, interleaved.

The builds share a package name, so each runs the suite in a worker process. A worker blocks at
each case and times it on request, so that only one of the two runs during a measurement. This
module must not import fysolve, because a worker selects its build after importing it.
"""

import importlib
import io
import math
import multiprocessing
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from bench.harness import Bench, Call, Check, Table, format_duration

MAX_RATIO = 1.1
_MIN_ROUNDS = 3
# A call that takes longer gets one round, and its warm-up counts as a second one.
_SLOW_CALL_SECONDS = 0.25
_ROUNDS_PER_BUDGET = 8
# A row above MAX_RATIO gets this many times the rounds, to tell a regression from an outlier.
_CONFIRMATION_FACTOR = 4


class Row(NamedTuple):
    title: str
    case: str
    seconds: float
    baseline_seconds: float
    ratio: float  # this build's time over the baseline's, as the median over the rounds
    noise: float  # about two standard errors of log(ratio)

    @property
    def is_regression(self) -> bool:
        """Whether the ratio exceeds MAX_RATIO by more than the noise."""
        return math.log(self.ratio / MAX_RATIO) > self.noise

    def format_times(self) -> str:
        return (
            f"{self.case:<56} {format_duration(self.seconds):>9} "
            f"{format_duration(self.baseline_seconds):>9} {self.ratio:>6.2f} ±{self.noise:>4.0%}"
        )


@dataclass(kw_only=True)
class WorkerBench(Bench):
    """A `Bench` that times fysolve's side of each case when the parent process requests it."""

    connection: Connection
    has_peers = False

    def run_case(
        self,
        table: Table,
        case: str,
        call: Call,
        peers: Mapping[str, Call],
        check: Check | None,
        note: str,
    ) -> None:
        warm_up_seconds = self.measure_mean_time(call, 1)
        self.connection.send(((table.title, case), warm_up_seconds))
        while count := self.connection.recv():
            self.connection.send(self.measure_mean_time(call, count))


def serve_suite(
    connection: Connection, directory: Path, suite: str, clock: Callable[[], float]
) -> None:
    """Run `suite` on the build in `directory`, and end with no label and the missing libraries."""
    sys.path.insert(0, str(directory))
    bench = WorkerBench(clock, connection=connection)
    with redirect_stdout(io.StringIO()):
        importlib.import_module(f"bench.suites.{suite}").run(bench)
    connection.send((None, bench.missing))


@contextmanager
def start_worker(directory: Path, suite: str, clock: Callable[[], float]) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    connection, worker_connection = context.Pipe()
    process = context.Process(target=serve_suite, args=(worker_connection, directory, suite, clock))
    process.start()
    worker_connection.close()  # so that `recv` raises EOFError if the worker exits
    try:
        yield connection
    finally:
        process.terminate()
        process.join()


def summarize_rounds(title: str, case: str, rounds: list[list[float]]) -> Row:
    """Reduce pairs of times to a row. Medians ignore the rounds that another process disturbed."""
    log_ratios = [math.log(seconds / baseline_seconds) for seconds, baseline_seconds in rounds]
    median = statistics.median(log_ratios)
    lower, _, upper = statistics.quantiles(log_ratios)
    # The half-width of the median's 95% confidence interval, as in a notched box plot.
    noise = 1.58 * (upper - lower) / math.sqrt(len(rounds))
    return Row(title, case, *map(statistics.median, zip(*rounds)), math.exp(median), noise)


def measure_case(
    workers: list[Connection], title: str, case: str, warm_up: list[float], budget: float
) -> Row:
    def measure_round(index: int, count: int) -> list[float]:
        times = [0.0, 0.0]
        for side in (index % 2, 1 - index % 2):  # alternate which build runs first
            workers[side].send(count)
            times[side] = workers[side].recv()
        return times

    rounds = [measure_round(0, 1)]
    seconds = max(*rounds[0], 1e-7)  # the slower build determines the call count
    count = max(1, int(budget / _ROUNDS_PER_BUDGET / seconds))
    if count > 1:  # one call of a fast case is dominated by cold caches, so calibrate again
        seconds = max(*measure_round(1, count), 1e-7)
        count, rounds = max(1, int(budget / _ROUNDS_PER_BUDGET / seconds)), []
    round_count = max(_MIN_ROUNDS, int(budget / (count * seconds)))
    if seconds > _SLOW_CALL_SECONDS:
        rounds, round_count = [warm_up, *rounds], 2
    for total in (round_count, _CONFIRMATION_FACTOR * round_count):
        rounds += [measure_round(index, count) for index in range(len(rounds), total)]
        row = summarize_rounds(title, case, rounds)
        if row.ratio <= MAX_RATIO:
            break
    return row


def compare_suite(bench: Bench, suite: str, baseline: Path) -> Iterator[Row]:
    """Yield a row for each case of `suite`, and add its missing libraries to `bench.missing`."""
    with (
        start_worker(Path(__file__).parents[1], suite, bench.clock) as worker,
        start_worker(baseline, suite, bench.clock) as baseline_worker,
    ):
        workers = [worker, baseline_worker]
        while True:
            (label, value), (baseline_label, baseline_value) = worker.recv(), baseline_worker.recv()
            if label != baseline_label:
                raise RuntimeError(f"the baseline must run the case {label}, got {baseline_label}")
            if label is None:
                bench.missing |= value
                return
            yield measure_case(workers, *label, [value, baseline_value], bench.budget)
            for connection in workers:
                connection.send(0)


def compare_builds(bench: Bench, suites: list[str], baseline: Path) -> bool:
    """Print the comparison, and return whether every suite ran with no regression."""
    print(f"Columns: case, this build, the build in {baseline}, their ratio, its noise.")
    rows: list[Row] = []
    failed_suites = []
    for suite in suites:
        try:
            for row in compare_suite(bench, suite, baseline):
                if not rows or row.title != rows[-1].title:
                    print(f"\n{row.title}")
                print(f"  {row.format_times()}", flush=True)
                rows.append(row)
        except EOFError:  # the worker has printed its traceback
            failed_suites.append(suite)

    slower_rows = sorted((row for row in rows if row.ratio > MAX_RATIO), key=lambda row: -row.ratio)
    print(f"\n{len(slower_rows)} of {len(rows)} rows are more than {MAX_RATIO - 1:.0%} slower.")
    for row in slower_rows:
        verdict = "SLOWER" if row.is_regression else "within noise"
        print(f"  {row.format_times()}  {verdict:<12}  {row.title}")
    if rows:
        mean = statistics.geometric_mean(row.ratio for row in rows)
        print(f"Geometric mean of all ratios: {mean:.3f}")
    if failed_suites:
        print(f"Suites that raised an exception: {', '.join(failed_suites)}")
    return not failed_suites and not any(row.is_regression for row in rows)
