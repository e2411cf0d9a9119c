"""`dtype`: the model runs under autocast, and everything round it stays in float32 or better."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

DType = torch.dtype | str | None
_DTYPES = {"float32": None, "bfloat16": torch.bfloat16, "float16": torch.float16}


def check_dtype(dtype: Any) -> torch.dtype | None:
    """None leaves the model as it is."""
    name = "float32" if dtype is None else str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}; not {dtype!r}.")
    return _DTYPES[name]


def autocast(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    return nullcontext() if dtype is None else torch.autocast(device.type, dtype)


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    """Suspend autocast, for our own arithmetic inside a model's pass."""
    return torch.autocast(device.type, enabled=False)
