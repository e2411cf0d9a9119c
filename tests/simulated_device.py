"""An accelerator that runs on the CPU, with real values, and refuses what a real one refuses.

Its tensors are CPU tensors whose storage bears a mark. They report the device's type, "cuda" or
"mps", and cannot meet the host's. It has a generator of its own. As "mps" it also has no float64
and few kernels for pooling by area. The meta device cannot stand in, since a sampler needs the
model's answers.
"""

from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from benchmarks.costs import DATA_DEPENDENT

_TO_PYTHON = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__format__"}
_READING = DATA_DEPENDENT | _TO_PYTHON | {"unique"}
_RANDOM = {"rand", "randn", "randint", "randperm", "bernoulli", "multinomial", "normal"}
_RANDOM |= {"rand_like", "randn_like", "normal_", "uniform_", "bernoulli_"}
_OF_THE_FIRST_ALONE = {"view_as", "expand_as", "grad", "_has_compatible_shallow_copy_type"}


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.is_away = torch.device(device).type != "cpu"
        return generator


class SimulatedDevice(TorchFunctionMode):
    """Within the block it is the best device present. `count` is how often the host has waited."""

    def __init__(self, kind="cuda"):
        super().__init__()
        self.device = torch.device(kind, 0)
        self.generator = _Generator(kind).manual_seed(0)
        self.count = 0

    def __enter__(self):
        self._patches = ExitStack()
        for target, replacement in self._stand_ins().items():
            self._patches.enter_context(patch(target, replacement, create=True))
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._patches.close()

    def _stand_ins(self):
        backend = f"torch.{self.device.type}"
        return {
            "torch.Generator": _Generator,
            "torch.accelerator.current_accelerator": lambda **_: torch.device(self.device.type),
            "torch.accelerator.current_stream": lambda: SimpleNamespace(is_capturing=lambda: False),
            f"{backend}.device_count": lambda: 1,
            f"{backend}.is_initialized": lambda: True,
            f"{backend}.get_device_name": lambda _: "simulated",
            f"{backend}.get_rng_state": lambda *_: self.generator.get_state(),
            f"{backend}.set_rng_state": lambda state, *_: self.generator.set_state(state),
        }

    def __torch_function__(self, func, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__
        tensors = _tensors_in((args, kwargs))
        away = any(map(is_away, tensors))
        if func is torch.device or name == "_parse_to" or func.__name__ == "__set__":
            return func(*args, **kwargs)
        if away and name in ("device", "is_cpu", "is_cuda", "is_mps"):
            return self.device if name == "device" else name == f"is_{self.device.type}"
        if away and name in ("numpy", "__array__"):
            raise TypeError("numpy cannot read a tensor on the device")

        wanted = _destination(name, args, kwargs)
        if name in ("__getitem__", "__setitem__", "copy_"):
            away = self._index(name, args)
        elif name in _OF_THE_FIRST_ALONE:
            away = is_away(tensors[0])
        elif away and wanted is None and any(t.ndim and not is_away(t) for t in tensors):
            raise RuntimeError(f"{name} got tensors on the host and on the device")
        lands_away = away if wanted is None else wanted
        is_move = name in ("to", "cpu", "as_tensor") and isinstance(args[0], Tensor)
        crosses = is_move and lands_away != is_away(args[0])
        self.count += (away and name in _READING) or (crosses and not lands_away)
        if name in _RANDOM:
            kwargs = kwargs | {"generator": self._generator(kwargs.get("generator"), lands_away)}

        if wanted:
            args = [*map(self._on_host, args)]
            kwargs = {key: self._on_host(value) for key, value in kwargs.items()}
        result = func(*args, **kwargs)
        result = result.clone() if crosses else result
        if self.device.type == "mps" and (away or lands_away):
            _refuse_as_mps(name, args, kwargs, _tensors_in(result), crosses and not lands_away)
        for tensor in _tensors_in(result) if lands_away else ():
            _mark(tensor)
        return result

    def _on_host(self, value):
        is_own = isinstance(value, str | torch.device) and str(value).startswith(self.device.type)
        return "cpu" if is_own else value

    def _generator(self, given, lands_away):
        if given is not None and getattr(given, "is_away", False) != lands_away:
            raise RuntimeError("a generator draws only on its own device")
        return self.generator if given is None and lands_away else given

    def _index(self, name, args):
        """The host may index the device, but not the other way round."""
        indices = [] if name == "copy_" else [t for t in _tensors_in(args[1]) if is_away(t)]
        if indices and not is_away(args[0]):
            raise RuntimeError("a tensor on the host is indexed by one on the device")
        self.count += any(index.dtype == torch.bool for index in indices)
        self.count += name != "__getitem__" and is_away(args[-1]) and not is_away(args[0])
        return is_away(args[0])


def _refuse_as_mps(name, args, kwargs, results, comes_back):
    """A move that also casts to float64 raises on a real one, or gives zeros."""
    if any(result.dtype == torch.float64 for result in results):
        raise TypeError(f"MPS has no float64{', so move first and then cast' * comes_back}")
    by_area = name.startswith("adaptive_avg_pool") or kwargs.get("mode") == "area"
    if by_area:
        sizes = zip(args[0].shape[::-1], results[0].shape[::-1], strict=True)
        if args[0].ndim == 5 or any(before % after for before, after in sizes):
            raise RuntimeError("MPS pools only planes, by sizes that divide")


def is_away(value):
    return isinstance(value, Tensor) and hasattr(value.untyped_storage(), "away")


def send_away(model, images):
    for tensor in (*model.parameters(), *model.buffers(), images):
        _mark(tensor)


def _mark(tensor):
    vars(tensor.untyped_storage())["away"] = True


def _tensors_in(value):
    if isinstance(value, dict):
        value = [*value.values()]
    if isinstance(value, tuple | list):
        return [tensor for part in value for tensor in _tensors_in(part)]
    return [value] if isinstance(value, Tensor) else []


def _destination(name, args, kwargs):
    """Tell whether the call asks for the device, for the host, or for neither."""
    if name == "cpu":
        return False
    for place in (kwargs.get("device"), *(args[1:2] if name in ("to", "type_as") else ())):
        if isinstance(place, Tensor):
            return is_away(place)
        if isinstance(place, str | torch.device):
            return torch.device(place).type != "cpu"
    return None
