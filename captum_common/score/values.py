"""This module reads real numbers: a regression, a similarity, or one class's lead over another.

A confidence brings its own scale, but a value does not. So we measure one, its *span*: the range
that the value covers over the clean input and a few fixed masks, which are called probes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..seeding import make_generator
from .outputs import NOT_FINITE, flat_columns
from .readings import SPAN_IN_LOG_ODDS, HeldValue, Reading, RisingValue, output_distance

# The probes are the empty mask, and a few pairs of opposite random masks on a coarse grid.
_N_PROBE_PAIRS = 3
PROBE_CELLS_PER_AXIS = 6
N_PROBES = 1 + 2 * _N_PROBE_PAIRS
# A span below this share of the value's size is rounding noise.
_ROUNDING = 1e-5


@dataclass(frozen=True)
class Values:
    """This interprets the output of a model that returns real numbers, one in each column.

    It has the methods of `Classes`, which does the same for a classifier.

    Attributes:
        two_sided: Whether the value should stay where it is. If not, it should be high.
        shape: The shape of one example's values.
    """

    two_sided: bool
    shape: tuple[int, ...]

    @property
    def is_binary(self) -> bool:
        return False

    @property
    def class_shape(self) -> tuple[int, ...]:
        return self.shape

    @property
    def description(self) -> str:
        return "values" if self.two_sided else "similarities"

    def columns(self, raw: Any, n_rows: int) -> Tensor:
        return flat_columns(raw, n_rows, self.shape)

    def requirements(self, columns: Tensor) -> dict[str, Tensor]:
        return {NOT_FINITE: columns.isfinite().all()}

    def as_logits(self, columns: Tensor) -> Tensor:
        """Return the columns as they are, since values can be subtracted as logits can."""
        return columns

    def default_targets(self, clean_columns: Tensor) -> Tensor:
        """Return the only value, or the highest similarity. Several values have no default."""
        n_columns = clean_columns.shape[1]
        if self.two_sided and n_columns > 1:
            raise ValueError(
                f"The model returns {n_columns} values per example. Say which to explain, with "
                "target= (--target, for a command)."
            )
        return clean_columns.argmax(1)

    def every_column(self, clean_columns: Tensor) -> Reading:
        """Return the reading of every column, of which only the values themselves are meaningful.

        The other fields are placeholders, since measuring the spans for them would cost queries.
        """
        return RisingValue(
            log_odds=clean_columns,
            distance=torch.zeros_like(clean_columns),
            native=clean_columns,
            predicted=torch.ones_like(clean_columns, dtype=torch.bool),
        )

    def restricted(self, raw: Any, kept: Tensor) -> Any:
        """Return the output as it is. Values do not compete, so omitting some changes no other."""
        return raw


class ValueReader(NamedTuple):
    """This turns a model's columns into readings of a value, for one batch.

    Its tensors have the shape (B,), or (B, k) for several targets per example.

    Attributes:
        as_logits: A function that puts the columns on a scale on which differences are meaningful.
        reading_type: `RisingValue` or `HeldValue`.
        distance_name: The name of the distance between two outputs.
        targets: The columns that are explained.
        rivals: The columns that are subtracted from them, if the user gave `against`.
        clean_values: The values of the clean inputs.
        unit: Their spans.
    """

    as_logits: Callable[[Tensor], Tensor]
    reading_type: type[Reading]
    distance_name: str
    targets: Tensor
    rivals: Tensor | None
    clean_values: Tensor
    unit: Tensor

    def __call__(self, columns: Tensor, examples: Tensor) -> Reading:
        """Read a pass whose row i comes from example `examples[i]`. Gradients flow through."""
        rows = self.select(examples)
        values = _values_of(self.as_logits(columns), rows.targets, rows.rivals)
        shifts = (values - rows.clean_values) / rows.unit
        reading = self.reading_type(
            log_odds=SPAN_IN_LOG_ODDS * shifts,
            distance=self._distances(shifts.detach()),
            native=values,
            predicted=torch.ones_like(shifts, dtype=torch.bool),
        )
        # A value counts as predicted for as long as half of its span is kept. Only a reading
        # can work out how much is kept, so the field above was a placeholder.
        return reading._replace(predicted=reading.kept > 0.5)

    def leads(self, columns: Tensor, examples: Tensor) -> Tensor:
        """Return the readings' log-odds, since a value has no rivals. See `ClassReader.leads`."""
        return self(columns, examples).log_odds

    def select(self, rows: slice | Tensor) -> "ValueReader":
        """Return the reader for some of the examples."""
        return self._replace(
            targets=self.targets[rows],
            rivals=None if self.rivals is None else self.rivals[rows],
            clean_values=self.clean_values[rows],
            unit=self.unit[rows],
        )

    def _distances(self, shifts: Tensor) -> Tensor:
        """Return each row's distance, where a clean value counts as 1 and another as 1 + shift."""
        altered = 1 + shifts.reshape(len(shifts), -1)
        clean = torch.ones_like(altered)
        every_target = torch.arange(altered.shape[1], device=altered.device).expand_as(altered)
        distances = output_distance(self.distance_name, altered, clean, targets=every_target)
        return distances[:, None].expand_as(altered).reshape(shifts.shape)


class _HasLogits(Protocol):
    """This is `Values`, or else `Classes`, since one class's lead over another is a value too."""

    def as_logits(self, columns: Tensor) -> Tensor: ...


def bind_values(
    score: _HasLogits,
    columns: Sequence[Tensor],
    targets: Tensor,
    rivals: Tensor | None,
    distance: str | None,
) -> ValueReader:
    """Return the reader of a batch, from its columns: the clean ones first, then each probe's."""
    values = torch.stack(
        [_values_of(score.as_logits(matrix.detach()), targets, rivals) for matrix in columns]
    )
    span = values.amax(0) - values.amin(0)
    size = values.abs().amax(0)
    # If the probes moved nothing, other masks still may. Rounding noise must not be the unit then.
    fallback_unit = torch.where(size > 0, size, 1)
    is_two_sided = isinstance(score, Values) and score.two_sided
    return ValueReader(
        as_logits=score.as_logits,
        reading_type=HeldValue if is_two_sided else RisingValue,
        distance_name=distance or "target",
        targets=targets,
        rivals=rivals,
        clean_values=values[0],
        unit=torch.where(span > _ROUNDING * size, span, fallback_unit),
    )


def probe_masks(grid_shape: Sequence[int]) -> Tensor:
    """Return the masks that measure a span, (N_PROBES, 1, *grid_shape).

    The empty mask alone is not enough, since two regions with opposite effects cancel when both are
    hidden. A mask that hides half of the input is likely to hide only one of them.
    """
    draws = torch.rand(_N_PROBE_PAIRS, 1, *grid_shape, generator=make_generator(0))
    halves = (draws > 0.5).float()
    empty = torch.zeros_like(halves[:1])
    return torch.cat([empty, halves, 1 - halves])


def _values_of(columns: Tensor, targets: Tensor, rivals: Tensor | None) -> Tensor:
    """Return the targets' columns, less the rivals' if there are any, in the targets' shape."""
    values = columns.gather(1, targets.reshape(len(targets), -1)).reshape(targets.shape)
    if rivals is None:
        return values
    return values - _values_of(columns, rivals, None)
