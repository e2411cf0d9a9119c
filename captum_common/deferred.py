"""Checks that wait on the device, so that none of them stops it."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from .warnings import FaithfulWarning, warn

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
