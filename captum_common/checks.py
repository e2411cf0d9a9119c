"""This module checks options, and conditions on tensors.

An option is checked at once, and the error names it. A condition on a tensor is not evaluated at
once, since that would make the CPU wait for a GPU. Its boolean stays on the device, and is copied
to the CPU (the "host") together with the next result that is needed there.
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

_HOST = torch.device("cpu")


def is_integer(value: Any) -> bool:
    """Tell whether this is one of Python's or numpy's integers. A boolean is not."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def check_integer(name: str, value: Any, minimum: int = 1) -> int:
    """Return the option as an int, or refuse it if it is no integer or is too small."""
    if not is_integer(value) or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    return int(value)


def check_positive(name: str, value: Any, maximum: float = math.inf) -> float:
    """Return the option as a float, or refuse it if it is not a finite number in (0, maximum]."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not 0 < float(value) <= min(maximum, sys.float_info.max):
        limit = "" if maximum == math.inf else f" and at most {maximum:g}"
        raise ValueError(f"{name} must be a finite number above 0{limit}, not {value!r}.")
    return float(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    """Return the option, or refuse it if it is none of the choices."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def check_flag(name: str, value: Any) -> bool:
    """Return the option as a bool. Anything else is refused, since the text "no" would be true."""
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def check_block(index: Any, n_blocks: int) -> int:
    """Return a transformer block's number, from 0. A negative index counts from the end."""
    if not (is_integer(index) and -n_blocks <= index < n_blocks):
        raise ValueError(f"There is no block {index!r}: the model's are 0 to {n_blocks - 1}.")
    return int(index) % n_blocks


def check_model(model: Any) -> nn.Module | None:
    """Return the option `model`, or refuse it if it is neither a module nor None."""
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    return model


def to_host(*tensors: Tensor) -> list[Tensor]:
    """Return the tensors on the CPU, in one transfer.

    They may travel as float32, so any integers must be small enough for that type to hold exactly.
    """
    on_device = [tensor for tensor in tensors if tensor.device != _HOST]
    if not on_device:
        return list(tensors)
    device = on_device[0].device
    # `cat` promotes the tensors to the widest of their types.
    packed = torch.cat([tensor.flatten().to(device) for tensor in on_device]).cpu()
    pieces = iter(packed.split([tensor.numel() for tensor in on_device]))
    on_host = []
    for tensor in tensors:
        if tensor.device != _HOST:
            tensor = next(pieces).view(tensor.shape).to(tensor.dtype)
        on_host.append(tensor)
    return on_host


class _Note(NamedTuple):
    """A note holds a warning, some examples, and a boolean for each that says if it applies.

    The booleans, `applies`, may still be on the device.
    """

    warning: FaithfulWarning
    examples: Sequence[int]
    applies: Tensor


class DeferredChecks:
    """This holds the errors and warnings of one call, until they reach the CPU with other data."""

    def __init__(self, n_examples: int) -> None:
        self._n_examples = n_examples
        self._requirements: dict[str, Tensor] = {}
        self._notes: list[_Note] = []
        # For each warning, these are the examples to which it is known to apply.
        self._concerned: dict[FaithfulWarning, set[int]] = defaultdict(set)

    def require(self, message: str, holds: Tensor) -> None:
        """Have the next `read` raise a ValueError with this message, unless the condition holds."""
        self._requirements[message] = holds & self._requirements.get(message, True)

    def note(self, warning: FaithfulWarning, examples: Sequence[int], applies: Tensor) -> None:
        """Have `finish` issue this warning, for those of the examples to which it applies."""
        self._notes.append(_Note(warning, examples, applies.expand(len(examples))))

    def read(self, *tensors: Tensor) -> list[Tensor]:
        """Return the tensors on the host, or raise the first error that was waiting."""
        requirements = self._requirements
        notes = self._notes
        self._requirements = {}
        self._notes = []
        waiting = [*requirements.values(), *(note.applies for note in notes)]
        # The loops below consume these in order: the requirements, the notes, and then `tensors`.
        arrived = iter(to_host(*waiting, *tensors))
        for message in requirements:
            if not next(arrived).tolist():
                raise ValueError(message)
        for note in notes:
            examples = list(compress(note.examples, next(arrived).tolist()))
            if examples:
                self._concerned[note.warning].update(examples)
        return list(arrived)

    def finish(self) -> None:
        """Raise any error that is still waiting, and then issue each warning once."""
        self.read()
        for warning, examples in self._concerned.items():
            warn(warning, [example in examples for example in range(self._n_examples)])
        self._concerned.clear()
