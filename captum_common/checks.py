"""Range checks for options, with messages that name the option.

Checks that wait on the device, so that none of them stops it.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import compress
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .warnings import FaithfulWarning, warn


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


_HOST = torch.device("cpu")


def to_host(*tensors: Tensor) -> list[Tensor]:
    """Return the tensors on the CPU, in one transfer. Integers must be small enough for float32."""
    away = [tensor for tensor in tensors if tensor.device != _HOST]
    if not away:
        return list(tensors)
    # `cat` promotes them to the widest of their types.
    packed = torch.cat([tensor.flatten().to(away[0].device) for tensor in away]).cpu()
    parts = iter(packed.split([tensor.numel() for tensor in away]))
    return [t if t.device == _HOST else next(parts).view(t.shape).to(t.dtype) for t in tensors]


class _Note(NamedTuple):
    warning: FaithfulWarning
    examples: Sequence[int]
    applies: Tensor  # to each of those examples; it may still be on the device


class DeferredChecks:
    """The errors and the warnings of one call, which reach the host with whatever is read next."""

    def __init__(self, n_examples: int) -> None:
        self._n_examples = n_examples
        self._requirements: dict[str, Tensor] = {}
        self._notes: list[_Note] = []
        self._concerned: dict[FaithfulWarning, set[int]] = defaultdict(set)

    def require(self, message: str, holds: Tensor) -> None:
        """Have the next `read` raise a ValueError with this message, unless the condition holds."""
        self._requirements[message] = holds & self._requirements.get(message, True)

    def note(self, warning: FaithfulWarning, examples: Sequence[int], applies: Tensor) -> None:
        self._notes.append(_Note(warning, examples, applies.expand(len(examples))))

    def read(self, *tensors: Tensor) -> list[Tensor]:
        """Return the tensors on the host, or raise the first error that was waiting."""
        requirements = self._requirements
        notes = self._notes
        self._requirements = {}
        self._notes = []
        waiting = [*requirements.values(), *(note.applies for note in notes)]
        arrived = iter(to_host(*waiting, *tensors))
        for message in requirements:
            if not next(arrived).tolist():
                raise ValueError(message)
        for note in notes:
            if examples := [*compress(note.examples, next(arrived).tolist())]:
                self._concerned[note.warning].update(examples)
        return list(arrived)

    def finish(self) -> None:
        """Raise any error that is still waiting, and then issue each warning once."""
        self.read()
        for warning, examples in self._concerned.items():
            warn(warning, [example in examples for example in range(self._n_examples)])
        self._concerned.clear()
