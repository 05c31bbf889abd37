"""Time fysolve against its peers, after checking that their results agree."""

import importlib
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Call = Callable[[], Any]
Check = Callable[[Any, Any], bool]
Floats = NDArray[np.floating]


def format_duration(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def make_check(atol: float) -> Check:
    """Return a test that two arrays, or two tuples of arrays, are equal within `atol`."""

    def is_close(actual: Any, expected: Any) -> bool:
        if isinstance(actual, tuple):
            return len(actual) == len(expected) and all(map(is_close, actual, expected))
        actual, expected = np.asarray(actual), np.asarray(expected)
        return actual.shape == expected.shape and np.allclose(actual, expected, rtol=0, atol=atol)

    return is_close


@dataclass
class Table:
    """One workload over many cases. A ratio is the fastest peer's time over fysolve's."""

    bench: "Bench"
    title: str
    target: float | None
    statistic: Literal["worst", "mean"]  # the ratio that must reach the target
    ratios: list[float] = field(default_factory=list)

    def compare(
        self,
        case: str,
        call: Call,
        peers: Mapping[str, Call],
        check: Check | None,
        note: str = "",
    ) -> None:
        """Time `call` against the fastest of `peers`, or alone if there is none.

        `check` compares their results. It is None for a peer that computes something else.
        """
        self.bench.run_case(self, case, call, peers, check, note)

    def record(
        self, case: str, seconds: float, peer: str, peer_seconds: float, note: str = ""
    ) -> None:
        """Add a row from times that the caller measured, for example in another process."""
        self.ratios.append(peer_seconds / seconds)
        print(
            f"  {case:<42} {format_duration(seconds):>9}  {peer:<24} "
            f"{format_duration(peer_seconds):>9} {self.ratios[-1]:>8.2f}×  {note}".rstrip(),
            flush=True,
        )

    def format_summary(self) -> str:
        if not self.ratios:
            return f"| {self.title} | no peer | | | |"
        worst, mean = min(self.ratios), math.exp(np.mean(np.log(self.ratios)))
        status = ""
        if self.target is not None:
            is_met = {"worst": worst, "mean": mean}[self.statistic] >= self.target
            status = f"{self.target:.3g}× ({self.statistic}): {'met' if is_met else 'missed'}"
        return f"| {self.title} | {worst:.3g}× | {mean:.3g}× | {max(self.ratios):.3g}× | {status} |"


@dataclass
class Bench:
    """The timer, the tables so far, and the names of the libraries that are not installed."""

    clock: Callable[[], float] = time.perf_counter
    budget: float = 0.15  # seconds for each implementation in each case
    tables: list[Table] = field(default_factory=list)
    missing: set[str] = field(default_factory=set)
    # False when two builds of fysolve are compared, so that suites skip the peers' setup.
    has_peers = True

    def import_optional(self, name: str) -> ModuleType | None:
        """Import a library that a case needs, or list it as missing and return None."""
        try:
            return importlib.import_module(name)
        except ImportError:
            self.missing.add(name)
            return None

    def import_peer(self, name: str) -> ModuleType | None:
        """Like `import_optional`, for a library that only the peer's side of a case needs."""
        return self.import_optional(name) if self.has_peers else None

    @contextmanager
    def open_table(
        self, title: str, target: float | None = None, statistic: Literal["worst", "mean"] = "worst"
    ) -> Iterator[Table]:
        table = Table(self, title, target, statistic)
        self.tables.append(table)
        print(f"\n{title}", flush=True)
        yield table

    def run_case(
        self,
        table: Table,
        case: str,
        call: Call,
        peers: Mapping[str, Call],
        check: Check | None,
        note: str,
    ) -> None:
        result = call()
        for name, peer in peers.items():
            if check and not check(result, peer()):
                raise AssertionError(f"{table.title}, {case}: fysolve and {name} disagree")
        seconds, *peer_seconds = self.measure_times(call, *peers.values())
        if peers:
            fastest_seconds, name = min(zip(peer_seconds, peers))
            table.record(case, seconds, name, fastest_seconds, note)
        else:
            print(f"  {case:<42} {format_duration(seconds):>9}  {note}".rstrip(), flush=True)

    def measure_times(self, *calls: Call) -> list[float]:
        """Return the minimum time of each call. Interleaving exposes all to the same noise."""
        minimum = [self.measure_mean_time(call, 1) for call in calls]
        elapsed = list(minimum)
        for round_index in range(1, 1000):
            # A call that exceeds the budget is timed three times, or once if it exceeds it tenfold.
            limit = 10 * self.budget if round_index < 3 else self.budget
            pending = [i for i, seconds in enumerate(elapsed) if seconds < limit]
            if not pending:
                break
            for i in pending:
                count = max(1, int(self.budget / 15 / max(minimum[i], 1e-7)))
                seconds = self.measure_mean_time(calls[i], count)
                minimum[i], elapsed[i] = min(minimum[i], seconds), elapsed[i] + seconds * count
        return minimum

    def measure_mean_time(self, call: Call, count: int) -> float:
        start = self.clock()
        for _ in range(count):
            call()
        return (self.clock() - start) / count
