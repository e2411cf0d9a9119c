"""This module writes files safely, and detects changes to the weights or code behind a result.

A file is written whole or not at all, and never over a file of another kind. A kind of file is
recognised by its mark: some bytes, such as b"PNG", that every such file has near its start.

A digest is a hash, and must match exactly. A fingerprint is a small sample of a model's weights,
and is compared with a tolerance. Both, and checksums, are stored beside results. So if the way in
which one is computed changes, the files that users have stored no longer match.
"""

import hashlib
import os
import uuid
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor, nn

from .checks import to_host

# A file's mark is looked for in this many bytes at its start.
_HEAD_BYTES = 64 * 1024
# A fingerprint takes this many values from each tensor, so it is cheap to take on every call.
_SAMPLES_PER_TENSOR = 8
# Two fingerprints may differ by bfloat16's rounding. Any training moves some values further.
_RELATIVE_TOLERANCE = 2**-7
_ABSOLUTE_TOLERANCE = 1e-6
# The source of these packages makes up the product's digest.
_PACKAGES = ("captum_common", "captum_coiba", "captum_faithful", "captum_metrics", "captum_mhe")


def write_atomically(path: Path, content: bytes, mark: bytes = b"") -> None:
    """Write the whole content to the path, or leave the path as it was."""
    with replacing(path, mark) as file:
        file.write(content)


@contextmanager
def replacing(path: Path, mark: bytes, text: bool = False) -> Iterator[IO[Any]]:
    """Yield an open temporary file, which replaces `path` if the block ends without an error."""
    check_replaceable(path, mark)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.parent / f".{uuid.uuid4().hex}.partial"
    try:
        with _create(temporary_path, text) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        # The error should name the user's file, and not the temporary one.
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def check_replaceable(path: Path, mark: bytes) -> None:
    """Refuse to overwrite a file that is not empty and lacks the mark."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if head and mark not in head:
        raise ValueError(
            f"{path} is a file of another kind than the one to be written, and is left as it "
            "is. Move it, or choose another name."
        )


def checksum_of(path: Path) -> int:
    """Return the CRC-32 of the file's content."""
    return zlib.crc32(path.read_bytes())


@cache
def product_digest() -> str:
    """Return a digest of this library's source, which reveals edits that keep the same version."""
    digest = hashlib.sha256()
    root = Path(__file__).parents[1]
    for package in _PACKAGES:
        for path in sorted((root / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def all_modules_of(models: Sequence[nn.Module]) -> list[nn.Module]:
    """Return all the models' modules. The list changes if one is added, removed or exchanged."""
    return [module for model in models for module in model.modules()]


def weights_digest(model: nn.Module) -> str:
    """Return a digest of every weight and buffer in the model's `state_dict`."""
    digest = hashlib.sha256()
    for entry in model.state_dict().values():
        for content in _bytes_of(entry):
            digest.update(content)
    return digest.hexdigest()


def fingerprints(modules: Sequence[nn.Module]) -> list[Tensor]:
    """Return two vectors on the CPU: samples of the weights, and of the running statistics.

    They are cheap enough to take on every call. Unlike a digest, they still match after the model
    has been cast to half precision.
    """
    weights: list[Tensor] = []
    running_statistics = []
    for module in modules:
        weights += module.parameters(recurse=False)
        for name, buffer in module.named_buffers(recurse=False):
            if "running_" in name:
                running_statistics.append(buffer)
    return to_host(_samples_of(weights), _samples_of(running_statistics))


def same_fingerprint(first: Tensor, second: Tensor) -> bool:
    """Tell whether two fingerprints differ by no more than a cast to half precision explains."""
    if first.shape != second.shape:
        return False
    return torch.allclose(first, second, rtol=_RELATIVE_TOLERANCE, atol=_ABSOLUTE_TOLERANCE)


def leaves_of(nested: Any, mapping_type: type[Mapping[Any, Any]] = Mapping) -> Iterator[Any]:
    """Yield the values inside nested tuples, lists and mappings, in order.

    A mapping that is not a `mapping_type` is yielded whole, like any other value.
    """
    if isinstance(nested, mapping_type):
        nested = list(nested.values())
    if isinstance(nested, tuple | list):
        for part in nested:
            yield from leaves_of(part, mapping_type)
    else:
        yield nested


def _create(path: Path, text: bool) -> IO[Any]:
    """Open a file for writing, which must not exist yet."""
    if text:
        return path.open("x", encoding="utf-8", errors="backslashreplace", newline="")
    return path.open("xb")


def _bytes_of(entry: object) -> Iterator[bytes | memoryview]:
    """Yield the bytes that stand for one entry of a `state_dict` in a digest.

    Most entries are tensors, but a quantised layer also has tuples, dtypes and packed weights.
    Values of any other type are left out.
    """
    for value in leaves_of(entry, mapping_type=dict):
        if isinstance(value, Tensor):
            tensor = value.dequantize() if value.is_quantized else value
            yield tensor.detach().cpu().float().contiguous().numpy().data
        elif isinstance(value, torch.ScriptObject):
            yield from _bytes_of(value.__getstate__())
        elif isinstance(value, str | int | float | torch.dtype):
            yield str(value).encode(errors="replace")


def _samples_of(tensors: Sequence[Tensor]) -> Tensor:
    """Return a few evenly spaced values of each tensor, joined into one float32 vector."""
    if not tensors:
        return torch.zeros(0)
    # A model may be spread over several devices.
    device = tensors[0].device
    samples = []
    for tensor in tensors:
        values = tensor.detach().flatten()
        stride = max(len(values) // _SAMPLES_PER_TENSOR, 1)
        sample = values[::stride][:_SAMPLES_PER_TENSOR]
        samples.append(sample.to(device).float())
    return torch.cat(samples)
