"""Scores that are real numbers: a regression, a similarity, or one class's lead over another.

A confidence brings its own scale, and a value does not. Its unit is its span: the range that it
covers over the clean image and a few fixed masks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..maps import resize
from ..seeding import make_generator
from .outputs import NOT_FINITE, flat_columns
from .readings import SPAN_IN_LOG_ODDS, HeldValue, Reading, RisingValue, distance

_PAIRS, _CELLS_PER_AXIS = 3, 6
N_PROBES = 1 + 2 * _PAIRS
_ROUNDING = 1e-5


@dataclass(frozen=True)
class Values:
    """The score of a model whose columns are real numbers."""

    two_sided: bool
    shape: tuple[int, ...]  # of one example's values

    @property
    def class_shape(self) -> tuple[int, ...]:
        return self.shape

    @property
    def is_binary(self) -> bool:
        return False

    @property
    def description(self) -> str:
        return "values" if self.two_sided else "similarities"

    def columns(self, raw: Any, n_rows: int) -> Tensor:
        return flat_columns(raw, n_rows, self.shape)

    def requirements(self, columns: Tensor) -> dict[str, Tensor]:
        return {NOT_FINITE: columns.isfinite().all()}

    def comparable(self, columns: Tensor) -> Tensor:
        return columns

    def restricted(self, raw: Any, kept: Tensor) -> Any:
        """Values do not compete, so leaving some out changes no other."""
        return raw

    def default_targets(self, clean: Tensor) -> Tensor:
        if self.two_sided and clean.shape[1] > 1:
            raise ValueError(
                f"The model returns {clean.shape[1]} values per image. Say which to explain, with "
                "target= (--target, for a command)."
            )
        return clean.argmax(1)

    def every_column(self, clean: Tensor) -> Reading:
        """With no span, which would cost queries."""
        return RisingValue(clean, torch.zeros_like(clean), clean, torch.ones_like(clean).bool())


class ValueReader(NamedTuple):
    """Like `Reader`. The tensors lead with (B,), or (B, k) for several targets per example."""

    comparable: Callable[[Tensor], Tensor]
    kind: type[Reading]
    distance: str
    targets: Tensor
    rivals: Tensor | None  # the columns that are subtracted
    clean: Tensor
    unit: Tensor

    def __call__(self, columns: Tensor, examples: Tensor) -> Reading:
        own = self.of(examples)
        values = _picked(self.comparable(columns), own.targets, own.rivals)
        shift = (values - own.clean) / own.unit
        rows = shift.detach().reshape(len(shift), -1)
        every = torch.arange(rows.shape[1], device=rows.device).expand_as(rows)
        apart = distance(self.distance, 1 + rows, torch.ones_like(rows), every)
        apart = apart[:, None].expand_as(rows).reshape(shift.shape)
        reading = self.kind(SPAN_IN_LOG_ODDS * shift, apart, values, shift)
        return reading._replace(predicted=reading.kept > 0.5)

    def of(self, rows: slice | Tensor) -> "ValueReader":
        return ValueReader(*self[:3], *(None if t is None else t[rows] for t in self[3:]))  # type: ignore[arg-type]


def bind_values(
    score: Any,
    seen: Sequence[Tensor],
    targets: Tensor,
    rivals: Tensor | None,
    distance: str | None,
) -> ValueReader:
    """`seen` holds the columns of a batch's clean images, and then those under each probe."""
    values = torch.stack([_picked(score.comparable(c.detach()), targets, rivals) for c in seen])
    span, size = values.amax(0) - values.amin(0), values.abs().amax(0)
    # If the probes moved nothing, other masks still may. Rounding noise must not be the unit.
    unit = torch.where(span > _ROUNDING * size, span, torch.where(size > 0, size, 1))
    kind = HeldValue if isinstance(score, Values) and score.two_sided else RisingValue
    return ValueReader(
        score.comparable, kind, distance or "target", targets, rivals, values[0], unit
    )


def probe_masks(size: Sequence[int]) -> Tensor:
    """(N_PROBES, 1, *size): nothing kept, and pairs of opposites, which part causes that cancel."""
    cells = torch.rand(_PAIRS, 1, *[_CELLS_PER_AXIS] * len(size), generator=make_generator(0))
    halves = resize((cells > 0.5).float(), size)
    return torch.cat([0 * halves[:1], halves, 1 - halves])


def _picked(columns: Tensor, targets: Tensor, rivals: Tensor | None) -> Tensor:
    own = columns.gather(1, targets.reshape(len(targets), -1)).reshape(targets.shape)
    return own if rivals is None else own - _picked(columns, rivals, None)
