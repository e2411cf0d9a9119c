"""What makes a model, a method or a file the same as before. Everything that is kept asks here."""

import hashlib
import inspect
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .findings import to_host

_SAMPLES_PER_TENSOR = 8
_PACKAGES = ("captum_common", "captum_coiba", "captum_faithful", "captum_metrics", "captum_mhe")


def structure_of(models: Sequence[nn.Module]) -> list[nn.Module]:
    """Equal for as long as no module is added, removed or exchanged."""
    return [module for model in models for module in model.modules()]


def weights_digest(model: nn.Module) -> str:
    """Of every weight and buffer."""
    digest = hashlib.sha256()
    for entry in model.state_dict().values():
        for content in _contents_of(entry):
            digest.update(content)
    return digest.hexdigest()


def _contents_of(entry: Any) -> Iterator[Any]:
    """Yield its bytes. A quantised layer's state also holds tuples, dtypes and packed weights."""
    if isinstance(entry, Tensor):
        values = entry.dequantize() if entry.is_quantized else entry
        yield values.detach().cpu().float().contiguous().numpy().data
    elif isinstance(entry, torch.ScriptObject):
        yield from _contents_of(entry.__getstate__())
    elif isinstance(entry, tuple | list | dict):
        for part in entry.values() if isinstance(entry, dict) else entry:
            yield from _contents_of(part)
    elif isinstance(entry, str | int | float | torch.dtype):
        yield str(entry).encode(errors="replace")


@cache
def product_digest() -> str:
    """Return a digest of this product's source, which changes whether or not its version does."""
    digest, root = hashlib.sha256(), Path(__file__).parents[1]
    for package in _PACKAGES:
        for path in sorted((root / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def fingerprints(modules: Sequence[nn.Module]) -> list[Tensor]:
    """A few values of each of the modules' weights, and of their running statistics.

    Cheap enough to take on every call, and unlike a digest they survive a cast to half precision.
    """
    weights = (weight for module in modules for weight in module.parameters(recurse=False))
    buffers = (pair for module in modules for pair in module.named_buffers(recurse=False))
    return to_host(_sampled(weights), _sampled(b for name, b in buffers if "running_" in name))


def same_fingerprint(one: Tensor, other: Tensor) -> bool:
    """Wide enough for bfloat16's rounding; any training moves some of the values further."""
    return one.shape == other.shape and torch.allclose(one, other, rtol=2**-7, atol=1e-6)


def code_digest(factory: Any) -> str:
    """Return "CODE.VALUES" for a user's function or class, with the helpers that it names.

    The second digest is of the numbers and texts that the code reads, which may be mere counters.
    """
    module = getattr(getattr(factory, "func", factory), "__module__", None)
    parts = [*_code_in(factory, module, set())]
    code = [part for part in parts if isinstance(part, tuple)]
    texts = (repr(found).encode(errors="replace") for found in (code, parts))
    return ".".join(hashlib.sha256(text).hexdigest()[:16] for text in texts)


def _code_in(value: Any, module: str | None, seen: set[int]) -> Iterator[Any]:
    """Yield a tuple for each piece of code in the user's module, and each plain value it reads."""
    if isinstance(value, str | int | float | None):
        yield value
        return
    if id(value) in seen:
        return
    seen.add(id(value))
    held: list[Any] = []
    if isinstance(value, tuple):
        held = [*value]
    elif isinstance(value, partial):
        held = [value.func, *value.args, *value.keywords, *value.keywords.values()]
    elif inspect.isclass(value):
        yield (value.__qualname__,)
        if value.__module__ == module:
            members = (v for name, v in vars(value).items() if callable(v) or name[:2] != "__")
            held = [*value.__bases__, *members]
    elif inspect.ismethod(value):
        held = [value.__func__, value.__self__]
    elif inspect.isfunction(value) and value.__module__ == module:
        named = inspect.getclosurevars(value)
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        held = [value.__code__, *defaults, *named.nonlocals.values(), *named.globals.values()]
    elif inspect.iscode(value):  # and not the source, which a notebook or an editor may have lost
        literals = [one for one in value.co_consts if isinstance(one, str | int | float)]
        yield value.co_code, value.co_names, literals
        held = [*value.co_consts]
    elif callable(value) and type(value).__module__ == module:
        held = [type(value), *getattr(value, "__dict__", {}).values()]
    elif callable(value):
        yield (getattr(value, "__qualname__", None),)
        held = [value.__wrapped__] if hasattr(value, "__wrapped__") else []
    for part in held:
        yield from _code_in(part, module, seen)


def checksum_of(path: Path) -> int:
    return zlib.crc32(path.read_bytes())


def _sampled(tensors: Iterable[Tensor]) -> Tensor:
    flat = (tensor.detach().flatten() for tensor in tensors)
    rows = [v[:: max(len(v) // _SAMPLES_PER_TENSOR, 1)][:_SAMPLES_PER_TENSOR] for v in flat]
    return torch.cat([row.to(rows[0].device).float() for row in rows]) if rows else torch.zeros(0)
