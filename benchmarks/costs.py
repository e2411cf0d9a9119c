"""Count what a piece of work costs: seconds, peak memory, model calls and waits for a GPU."""

import multiprocessing
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

# These operators return a Python value, or a tensor whose shape depends on the input's values.
DATA_DEPENDENT = {"nonzero", "masked_select", "equal", "allclose", "unique_consecutive"}
# The dispatcher knows `item` and `unique` by other names.
_READING_OPERATORS = DATA_DEPENDENT | {"_local_scalar_dense", "_unique2", "unique_dim"}


class ProcessResult(NamedTuple):
    """A function has returned `value`, in a process whose resident memory peaked at `peak_mb`."""

    value: Any
    peak_mb: float


def seconds(work: Callable[[], object]) -> float:
    """Call `work`, and return how long it took on the wall clock."""
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


class Stopwatch:
    """A stopwatch adds up the `seconds` from each start to the next stop."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._started = 0.0

    def start(self) -> None:
        self._started = time.perf_counter()

    def stop(self) -> None:
        self.seconds += time.perf_counter() - self._started

    def reset(self) -> None:
        self.seconds = 0.0


def in_fresh_process(work: Callable[..., Any], *arguments: Any) -> ProcessResult:
    """Call `work` in a process of its own, so that nothing else counts in its peak memory."""
    # A fork server's children start small, whereas a spawned child inherits its parent's peak.
    context = multiprocessing.get_context("forkserver")
    with ProcessPoolExecutor(max_workers=1, mp_context=context) as pool:
        return pool.submit(_run_and_read_peak, work, *arguments).result()


class ScalarReads(TorchDispatchMode):
    """This mode counts the operators that would wait for a GPU, also where there is none."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ in _READING_OPERATORS:
            self.count += 1
        return func(*args, **(kwargs or {}))


@contextmanager
def counted(model: nn.Module, reads: ScalarReads | None) -> Iterator[Counter[str]]:
    """Yield a counter, which holds "calls", "rows" and "reads" once the block has ended.

    A call is a forward pass of the model, a row is an image in one, and a read is a wait for a GPU.
    """
    counts: Counter[str] = Counter()

    def count_call(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        counts["calls"] += 1
        counts["rows"] += len(inputs[0])

    counting_reads = nullcontext() if reads is None else reads
    with model.register_forward_pre_hook(count_call), counting_reads:
        yield counts
    counts["reads"] = 0 if reads is None else reads.count


def _run_and_read_peak(work: Callable[..., Any], *arguments: Any) -> ProcessResult:
    import resource  # Windows lacks it, and the tests import this file there too.

    warnings.simplefilter("ignore", UserWarning)
    value = work(*arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # macOS counts in bytes, and Linux in kilobytes.
    units_per_mb = 1e6 if sys.platform == "darwin" else 1e3
    return ProcessResult(value, peak / units_per_mb)
