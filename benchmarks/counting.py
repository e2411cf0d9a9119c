"""Counting what costs time on a GPU, without one: model calls, rows, and waits for the host."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

DATA_DEPENDENT = {"nonzero", "masked_select", "equal", "allclose", "unique_consecutive"}
_READING_OPERATORS = DATA_DEPENDENT | {"_local_scalar_dense", "_unique2", "unique_dim"}


class ScalarReads(TorchDispatchMode):
    """Counts the operators that would wait if their tensor were on a GPU, wherever it is."""

    count = 0

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += func.overloadpacket.__name__ in _READING_OPERATORS
        return func(*args, **(kwargs or {}))


@contextmanager
def counted(model: nn.Module, reads: ScalarReads | None) -> Iterator[Counter[str]]:
    """Its "calls", "rows" and "reads" are there when the block ends."""
    counts: Counter[str] = Counter()
    hook = model.register_forward_pre_hook(lambda _, x: counts.update(calls=1, rows=len(x[0])))
    with hook, reads or nullcontext():
        yield counts
    counts["reads"] = reads.count if reads else 0
