"""A reading is all that the methods and the metrics know of a model's output.

It has the same fields whether the model gives confidences or real numbers. For a real number, the
fields are scaled so that a method can use them as if they came from a confidence. The scale is the
number's "span": the range that it covers over the clean input and a few fixed masks.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

Distance = Literal["l1", "l2", "l4", "linf", "dice", "target"]
_NORM_ORDERS = {"l1": 1.0, "l2": 2.0, "l4": 4.0, "linf": torch.inf}
DISTANCES = (*_NORM_ORDERS, "dice", "target")
# A value that moves across its whole span counts as much as log-odds that move by this.
SPAN_IN_LOG_ODDS = 4.0
# A relative difference below this is rounding error. It is about eight epsilons of float32.
_ROUNDING = 1e-6


class Reading(NamedTuple):
    """A reading says what the model made of the target in some inputs. Its fields share one shape.

    Attributes:
        log_odds: log(p / (1 - p)) of the confidence p. Unlike p, they never saturate.
        distance: How far the whole output is from the clean input's.
        native: The model's own output for the target, such as its logit, with no conversion.
        predicted: Whether the target is what the model predicts.
    """

    log_odds: Tensor
    distance: Tensor
    native: Tensor
    predicted: Tensor

    @property
    def two_sided(self) -> bool:
        """Tell whether a change in either direction is bad. Otherwise only a fall is."""
        return False

    @property
    def value(self) -> Tensor:
        """Return the number that records and metrics report, which here is the confidence."""
        return self.log_odds.sigmoid()

    @property
    def kept(self) -> Tensor:
        """Return how much of the model's answer survives in these inputs, from about 0 to 1.

        For a class this is the confidence. For a real number it is 1 at the clean input's value,
        and 0 once the value has fallen by its whole span.
        """
        return self.value

    @property
    def log_weight(self) -> Tensor:
        """Return log(confidence), without underflow. RISE, for one, weights its masks by it."""
        return logsigmoid(self.log_odds)

    @property
    def merit(self) -> Tensor:
        """Return what MHE's sampler and CoIBA's fit maximise, which here is the log-confidence."""
        return self.log_weight

    def drop(self, clean: "Reading") -> Tensor:
        """Return the fall of the value from the clean input's, up to a constant.

        The exact fall is p_clean - p. This returns 1 - p if p_clean is above 1/2, and -p otherwise.
        Either differs from the fall by a constant, and is near zero, where floats are most precise.
        """
        return torch.where(clean.log_odds > 0, (-self.log_odds).sigmoid(), -self.value)

    def is_flat(self, native: bool = False) -> Tensor:
        """Tell whether the log-odds, or the native scores, are all alike along the last axis."""
        scores = self.native if native else self.log_odds
        spread = scores.amax(-1) - scores.amin(-1)
        return spread <= _ROUNDING * scores.abs().amax(-1).clamp(min=1)

    def map(self, function: Callable[..., Tensor], *others: "Reading") -> "Reading":
        """Apply a function to each field, together with the same field of the other readings."""
        return type(self)(*map(function, self, *others))

    def at(self, *index: Any) -> "Reading":
        """Index every field."""
        return self.map(lambda field: field[index])


class RisingValue(Reading):
    """This reads a real number that should be high, such as a similarity.

    Its `log_odds` field holds SPAN_IN_LOG_ODDS * (value - clean value) / span. That field is
    therefore the same if the model's output is shifted or multiplied by a positive constant.
    """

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
        """Return the log of a pseudo-confidence, which is 1/2 after a fall of half the span."""
        return logsigmoid(self.log_odds + SPAN_IN_LOG_ODDS / 2)

    def drop(self, clean: Reading) -> Tensor:
        return -self.log_odds

    def is_flat(self, native: bool = False) -> Tensor:
        """Judge by the values themselves, since the scaled log-odds would magnify rounding."""
        spread = self.native.amax(-1) - self.native.amin(-1)
        return spread <= _ROUNDING * self.native.abs().amax(-1)


class HeldValue(RisingValue):
    """This reads a real number that should stay where it is, such as a predicted age."""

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
    """Concatenate readings along an axis."""
    first, *others = readings
    return first.map(lambda *fields: torch.cat(fields, axis), *others)


def output_distance(name: str, masked: Tensor, clean: Tensor, targets: Tensor) -> Tensor:
    """Return how far masking has moved each row of confidences, (rows,).

    The confidences have the shape (rows, classes), and the targets (rows, k).
    """
    difference = masked - clean
    if name == "target":
        return difference.gather(1, targets).abs().amax(1)
    if name == "dice":
        # This is 1 - 2 p.q / (p.p + q.q), in a form that is exactly 0 for p = q.
        total = (masked.square() + clean.square()).sum(1).clamp(min=torch.finfo(clean.dtype).tiny)
        return difference.square().sum(1) / total
    return torch.linalg.vector_norm(difference, _NORM_ORDERS[name], dim=1)
