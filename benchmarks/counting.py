"""Counting what costs time on a GPU, without one: model calls, rows, and waits for the host."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

AWAY = torch.device("cpu", 1)  # PyTorch takes this name, and treats it as the CPU
_DATA_DEPENDENT = {"nonzero", "masked_select", "equal", "allclose", "unique_consecutive"}
_READING_OPERATORS = _DATA_DEPENDENT | {"_local_scalar_dense", "_unique2", "unique_dim"}
_TO_PYTHON = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__format__"}
_READING_FUNCTIONS = _DATA_DEPENDENT | _TO_PYTHON | {"unique"}


class ScalarReads(TorchDispatchMode):
    """Counts the operators that would wait if their tensor were on a GPU, wherever it is."""

    count = 0

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += func.overloadpacket.__name__ in _READING_OPERATORS
        return func(*args, **(kwargs or {}))


class SimulatedDevice(TorchFunctionMode):
    """Makes `AWAY` behave like an accelerator, with real values: mixing its tensors with the
    host's is an error, and whatever comes back from it is counted. The meta device cannot stand
    in, since a sampler needs the model's answers."""

    count = 0

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        tensors = _tensors_in((args, kwargs))
        away, wanted = any(map(is_away, tensors)), _destination(name, args, kwargs)
        if name == "device" and away:
            return AWAY
        if name in ("numpy", "__array__") and away:
            raise TypeError("numpy cannot read a tensor on the device")
        if name in ("__getitem__", "__setitem__", "copy_"):
            away = self._index(name, args)
        elif name in ("view_as", "expand_as", "grad"):
            away = is_away(tensors[0])
        elif away and wanted is None:
            _refuse_mixtures(name, tensors)
        crosses = wanted is not None and bool(args) and wanted != is_away(args[0])
        copies = crosses and name in ("to", "cpu", "as_tensor") and isinstance(args[0], Tensor)
        self.count += (away and name in _READING_FUNCTIONS) or (copies and not wanted)
        result = func(*args, **kwargs)
        result = result.clone() if copies else result
        for tensor in _tensors_in(result) if (away if wanted is None else wanted) else ():
            _mark(tensor)
        return result

    def _index(self, name: str, args: Any) -> bool:
        """The host may index the device, but not the other way round."""
        indices = [] if name == "copy_" else [t for t in _tensors_in(args[1]) if is_away(t)]
        if indices and not is_away(args[0]):
            raise RuntimeError("a tensor on the host is indexed by one on the device")
        self.count += any(index.dtype == torch.bool for index in indices)
        self.count += name != "__getitem__" and is_away(args[-1]) and not is_away(args[0])
        return is_away(args[0])


def is_away(value: Any) -> bool:
    return isinstance(value, Tensor) and hasattr(value.untyped_storage(), "away")


def send_away(model: nn.Module, images: Tensor) -> None:
    for tensor in (*model.parameters(), *model.buffers(), images):
        _mark(tensor)


def _mark(tensor: Tensor) -> None:
    vars(tensor.untyped_storage())["away"] = True


def _tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _destination(name: str, args: Any, kwargs: Any) -> bool | None:
    """Whether the call asks for the device, for the host, or for neither."""
    if name == "cpu":
        return False
    for place in (kwargs.get("device"), *(args[1:2] if name in ("to", "type_as") else ())):
        if isinstance(place, Tensor | str | torch.device):
            return is_away(place) if isinstance(place, Tensor) else torch.device(place) == AWAY
    return None


def _refuse_mixtures(name: str, tensors: list[Tensor]) -> None:
    if any(tensor.ndim and not is_away(tensor) for tensor in tensors):
        raise RuntimeError(f"{name} got tensors on the host and on the device")


@contextmanager
def counted(
    model: nn.Module, reads: ScalarReads | SimulatedDevice | None
) -> Iterator[Counter[str]]:
    """Its "calls", "rows" and "reads" are there when the block ends."""
    counts: Counter[str] = Counter()
    hook = model.register_forward_pre_hook(lambda _, x: counts.update(calls=1, rows=len(x[0])))
    with hook, reads or nullcontext():
        yield counts
    counts["reads"] = reads.count if reads else 0
