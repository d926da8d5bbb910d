"""Times our side of a case beside a peer's."""

import multiprocessing
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

#: ``make bench`` installs the peers here, without their dependencies.
PEERS = Path(os.environ.get('MMBATCH_PEERS', Path(__file__).parents[1] / '.peers'))
#: Real data, or None. Cases that need it are left out without it.
DATA = Path(os.environ['MMBATCH_DATA']) if os.environ.get('MMBATCH_DATA') else None


@dataclass
class Case:
    """The same work done twice. ``check`` gets both results and raises if they disagree.

    If given, ``fresh`` makes the one argument of each call, outside the timing. The time of a call
    is divided by ``count``.
    """

    work: str
    peer_name: str
    peer: Callable[..., Any]
    ours: Callable[..., Any]
    check: Callable[[Any, Any], None]
    target: float = 2
    fresh: Callable[[], Any] | None = None
    threaded: bool = True
    repeats: int = 5
    count: int = 1
    clock: Callable[[], float] = time.perf_counter
    wait: Callable[[], None] | None = None  # Waits for an accelerator.


@dataclass
class Figure:
    """A measurement that is not a ratio of two times, such as memory or padding."""

    work: str
    peer_name: str
    peer: str
    ours: str
    target: str = ''
    met: bool = True


def time_case(case: Case) -> tuple[float, float]:
    """Check and warm up, then alternate the two sides. Returns the median ms: (peer, ours)."""
    case.check(_call(case, case.peer)[0], _call(case, case.ours)[0])
    times = [(_call(case, case.peer)[1], _call(case, case.ours)[1]) for _ in range(case.repeats)]
    peer, ours = zip(*times, strict=True)
    return statistics.median(peer) / case.count, statistics.median(ours) / case.count


def peak_growth(prepare: Callable[[], Callable[[], Any]]) -> float:
    """The MB by which the call that ``prepare`` returns raises the peak memory of a new process."""

    def measure() -> None:
        work = prepare()
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        work()
        after = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        result.value = (after - before) / (1e6 if sys.platform == 'darwin' else 1e6 / 1024)

    context = multiprocessing.get_context('fork')
    result = context.Value('d', float('nan'))
    (process := context.Process(target=measure)).start()
    process.join()
    return result.value


def _call(case: Case, side: Callable[..., Any]) -> tuple[Any, float]:
    arguments = (case.fresh(),) if case.fresh else ()
    # CPU time is the steadier clock for one thread on a busy machine.
    clock = time.process_time if os.environ.get('MMBATCH_BENCH_CPU_TIME') else case.clock
    if case.wait:
        case.wait()
    start = clock()
    result = side(*arguments)
    if case.wait:
        case.wait()
    return result, (clock() - start) * 1000
