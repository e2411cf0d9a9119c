"""Range checks for options, with messages that name the option."""

import math
import sys
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from torch import nn


def is_integer(value: Any) -> bool:
    """True for Python's and numpy's integers, and not for booleans."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def check_integer(name: str, value: Any, minimum: int = 1) -> int:
    if not is_integer(value) or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    return int(value)


def check_positive(name: str, value: Any, maximum: float = math.inf) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not 0 < float(value) <= min(maximum, sys.float_info.max)
    ):
        limit = "" if maximum == math.inf else f" and at most {maximum:g}"
        raise ValueError(f"{name} must be a finite number above 0{limit}, not {value!r}.")
    return float(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def check_flag(name: str, value: Any) -> bool:
    if value not in (True, False):  # the text "no" would be true
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def check_block(index: Any, n_blocks: int) -> int:
    """A block's number, counted from 0. A negative one counts from the end."""
    if not (is_integer(index) and -n_blocks <= index < n_blocks):
        raise ValueError(f"There is no block {index!r}: the model's are 0 to {n_blocks - 1}.")
    return int(index) % n_blocks


def check_model(model: Any) -> nn.Module | None:
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    return model
