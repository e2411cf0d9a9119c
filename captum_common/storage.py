"""The one way to write a user's file: whole or not at all, and never over one of another kind.

What makes a model, a method or a file the same as before. Everything that is kept asks here.
"""

import hashlib
import os
import uuid
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor, nn

from .checks import to_host

_HEAD = 1 << 16  # bytes


def write_atomically(path: Path, content: bytes, mark: bytes = b"") -> None:
    with replacing(path, mark) as file:
        file.write(content)


@contextmanager
def replacing(path: Path, mark: bytes, text: bool = False) -> Iterator[IO[Any]]:
    """A file that takes the path's place when the block has ended well."""
    check_replaceable(path, mark)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.parent / f".{uuid.uuid4().hex}.partial"
    as_text: dict[str, Any] = {"encoding": "utf-8", "errors": "backslashreplace", "newline": ""}
    try:
        with partial.open("x", **as_text) if text else partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def check_replaceable(path: Path, mark: bytes) -> None:
    """`mark` is what every file of this kind has near its start."""
    if path.is_file():
        with path.open("rb") as file:
            head = file.read(_HEAD)
        if head and mark not in head:
            raise ValueError(
                f"{path} is a file of another kind than the one to be written, and is left as it "
                "is. Move it, or choose another name."
            )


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
    digest = hashlib.sha256()
    root = Path(__file__).parents[1]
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


def checksum_of(path: Path) -> int:
    return zlib.crc32(path.read_bytes())


def _sampled(tensors: Iterable[Tensor]) -> Tensor:
    flat = (tensor.detach().flatten() for tensor in tensors)
    rows = [v[:: max(len(v) // _SAMPLES_PER_TENSOR, 1)][:_SAMPLES_PER_TENSOR] for v in flat]
    return torch.cat([row.to(rows[0].device).float() for row in rows]) if rows else torch.zeros(0)
