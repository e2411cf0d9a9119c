"""How far masking has moved a model's output.

What the methods and the metrics know of a model's output.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

_NORMS = {"l1": 1.0, "l2": 2.0, "l4": 4.0, "linf": torch.inf}
DISTANCES = (*_NORMS, "dice", "target")


def distance(name: str, masked: Tensor, clean: Tensor, targets: Tensor) -> Tensor:
    """(rows,) for confidences of shape (rows, classes) and targets of shape (rows, k)."""
    if name == "target":
        return (masked - clean).gather(1, targets).abs().amax(1)
    if name == "dice":  # 1 - 2 p.q / (p.p + q.q), in a form that is exactly 0 for p = q
        total = (masked.square() + clean.square()).sum(1).clamp(min=torch.finfo(clean.dtype).tiny)
        return (masked - clean).square().sum(1) / total
    return torch.linalg.vector_norm(masked - clean, _NORMS[name], dim=1)


# A value that moves across its whole span counts as much as log-odds that move by this.
SPAN_IN_LOG_ODDS = 4.0
_ROUNDING = 1e-6  # a few steps of float32


class Reading(NamedTuple):
    """What the model made of the target in some images. All the tensors have one shape."""

    log_odds: Tensor  # of the confidence; unlike that, they do not saturate
    distance: Tensor  # of the whole output from the clean image's
    native: Tensor  # on the model's own scale, for the methods that are defined on logits
    predicted: Tensor  # whether the target is what the model predicts

    @property
    def two_sided(self) -> bool:
        """Whether a rise is as much a loss as a fall."""
        return False

    @property
    def value(self) -> Tensor:
        """What records and metrics report: the confidence."""
        return self.log_odds.sigmoid()

    @property
    def kept(self) -> Tensor:
        """How much of the result is there, from about 0 to 1."""
        return self.value

    @property
    def log_weight(self) -> Tensor:
        """The log of a weight that is linear in the value. Exact where that underflows."""
        return logsigmoid(self.log_odds)

    @property
    def merit(self) -> Tensor:
        """What a chain or a bottleneck seeks to raise."""
        return self.log_weight

    def drop(self, clean: "Reading") -> Tensor:
        """The fall of the value, up to a constant: of f or 1 - f, whichever rounds less."""
        return torch.where(clean.log_odds > 0, (-self.log_odds).sigmoid(), -self.value)

    def is_flat(self, field: str = "log_odds") -> Tensor:
        """Whether the readings along the last axis differ by no more than rounding."""
        scores = getattr(self, field)
        return scores.amax(-1) - scores.amin(-1) <= _ROUNDING * scores.abs().amax(-1).clamp(min=1)

    def map(self, function: Callable[..., Tensor], *others: "Reading") -> "Reading":
        return type(self)(*map(function, self, *others))

    def at(self, *index: Any) -> "Reading":
        return self.map(lambda part: part[index])


class RisingValue(Reading):
    """Of a real number that should be high. `log_odds` measure its shift from the clean image's,
    in a unit that masking sets, so they are the same for any offset and scale."""

    @property
    def _shift(self) -> Tensor:
        return self.log_odds / SPAN_IN_LOG_ODDS

    @property
    def value(self) -> Tensor:
        return self.native

    @property
    def kept(self) -> Tensor:
        return 1 + self._shift

    @property
    def log_weight(self) -> Tensor:
        return (1 + self._shift).clamp(min=_ROUNDING).log()

    @property
    def merit(self) -> Tensor:
        """As a confidence would be that is one half midway through the span."""
        return logsigmoid(self.log_odds + SPAN_IN_LOG_ODDS / 2)

    def drop(self, clean: Reading) -> Tensor:
        return -self.log_odds

    def is_flat(self, field: str = "native") -> Tensor:
        return self.native.amax(-1) - self.native.amin(-1) <= _ROUNDING * self.native.abs().amax(-1)


class HeldValue(RisingValue):
    """Of a real number that should stay where it is."""

    @property
    def two_sided(self) -> bool:
        return True

    @property
    def kept(self) -> Tensor:
        return 1 - self._shift.abs()

    @property
    def merit(self) -> Tensor:
        return -self.log_odds.abs()


def joined(readings: Sequence[Reading], axis: int = 0) -> Reading:
    return readings[0].map(lambda *parts: torch.cat(parts, axis), *readings[1:])
