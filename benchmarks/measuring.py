"""Time and peak memory, each measured in a process of its own."""

import multiprocessing
import resource
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def in_fresh_process(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """The result, and the process's peak resident memory in MB."""
    # A fork server's children start small, whereas a spawned child inherits its parent's peak.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_with_peak, work, *arguments).result()


def _with_peak(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    warnings.simplefilter("ignore", UserWarning)
    result = work(*arguments)
    unit = 1e6 if sys.platform == "darwin" else 1e3
    return result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit
