"""This module prepares the inputs of a metric that runs the model.

Such a metric hides some features of each example, as the example's map suggests, and reads what the
model makes of the rest. A *variant* is one such way to alter an example, for instance one step of a
deletion curve. All the variants of all the examples go through the model together, a row for each.

A `Reading` is the model's answer for the target: its confidence, its log-odds and so on. The
*explained image* is the input with the map applied to it as a soft mask.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from captum_common.arguments import Call, DType, in_float64, single
from captum_common.axes import InputAxes, check_input_axes
from captum_common.batch import Batch
from captum_common.checks import check_integer
from captum_common.features import Features, pixels_of
from captum_common.items import Places, soft_vectors
from captum_common.maps import Sign, is_constant, per_map, soft_map, summed_map
from captum_common.packing import PackedBatch, any_batch
from captum_common.question import Question
from captum_common.runner import ModelFunction
from captum_common.score.classes import Output, Score
from captum_common.score.readings import Reading
from captum_common.warnings import UndefinedScoreWarning, warn

# As in Captum, a tensor may come in a tuple.
Images = Tensor | tuple[Tensor, ...]
Attributions = Tensor | np.ndarray | tuple[Tensor, ...]
# A function of this type makes the masks, or the model's inputs, for one pass. Its two arguments
# hold the number of each row's example and the number of each row's variant, on the CPU.
MakeVariants = Callable[[Tensor, Tensor], Tensor]

_CONSTANT_MAP = UndefinedScoreWarning(
    "A constant map scores NaN. In the metrics that take sign=, so does a map without a "
    "positive part: pass sign='absolute' or sign='raw' there."
)


class SharedModel(NamedTuple):
    """This takes the model's place when several metrics judge the same maps of the same images.

    It holds the results of forward passes, so that one metric need not repeat those of another.

    Attributes:
        model: The model itself.
        score: The `Score` object, which interprets the model's output, for instance as logits.
        clean: The model's output for the clean images, (B, classes).
        explained: The readings of the explained images at the default baseline, for each `sign`
            that a metric has asked for so far.
    """

    model: Callable[..., Any]
    score: Score
    clean: Tensor
    explained: dict[str, Reading]


class Judge(NamedTuple):
    """A judge is the model whose answers score a map, with the arguments that say how to run it."""

    forward_func: ModelFunction | SharedModel
    output: Output
    input_axes: InputAxes
    dtype: DType
    max_examples_per_batch: int | None


@dataclass(frozen=True)
class Setup:
    """A setup holds all that a metric works with inside a `with metric_inputs(...)` block.

    Attributes:
        question: The model, the batch and the targets.
        features: The things that the metric may hide.
        maps: The attributions as one value per feature, (B, features), signed and unscaled.
        clean: The reading of the clean inputs, (B,).
        explained: The readings of the explained images that are known already, as in
            `SharedModel`.
    """

    question: Question
    features: Features
    maps: Tensor
    clean: Reading
    explained: dict[str, Reading]

    @property
    def batch(self) -> Batch:
        return self.question.batch

    @property
    def relevance(self) -> Tensor:
        """Return the values by which the features are ranked, (B, features).

        For a regressor, a feature that lowers the value matters as much as one that raises it.
        """
        return self.maps.abs() if self.clean.two_sided else self.maps

    def soft_masks(self, sign: Sign) -> Tensor:
        """Return S, the maps scaled to [0, 1], (B, features)."""
        return soft_map(self.maps, sign)

    def ranks(self, values: Tensor) -> Tensor:
        """Return each feature's rank, from 0 for the highest value, (B, features)."""
        return ranks(values)

    def usable_steps(self, steps: int) -> int:
        """Return the steps of a curve, which are never more than the features."""
        return min(steps, self.features.count)

    def counts(self, steps: int) -> Tensor:
        """Return how many features have changed at each point of a curve, (B, steps + 1)."""
        counts = torch.arange(steps + 1, device=self.batch.device) * self.features.count // steps
        return counts.expand(len(self.batch), -1)

    def fractions(self, steps: int) -> Tensor:
        """Return the share of the features that have changed at each point, (steps + 1,)."""
        return in_float64(self.counts(steps)[0]) / self.features.count

    def read_masked(self, n_variants: int, make_masks: MakeVariants) -> Reading:
        """Return the reading of every example under each of its masks, (B, n_variants).

        `make_masks` returns (rows, features), where 1 keeps a feature and 0 puts the baseline in
        its place.
        """

        def make_inputs(examples: Tensor, variants: Tensor) -> Tensor:
            masks = make_masks(examples, variants)
            return self.features.apply(masks, self.batch.for_rows(examples))

        return self.read_altered(n_variants, make_inputs)

    def read_altered(self, n_variants: int, make_inputs: MakeVariants) -> Reading:
        """Return the reading of every variant of every example, (B, n_variants), on the CPU."""
        examples = self.batch.examples.repeat_interleave(n_variants)
        variants = torch.arange(n_variants).repeat(len(self.batch))

        def make_rows(rows: slice) -> Tensor:
            return make_inputs(examples[rows], variants[rows])

        by_row = self.question.read_altered(make_rows, examples)
        by_example = by_row.map(lambda field: field.view(-1, n_variants))
        if by_example.two_sided:
            return self._with_rises_as_falls(by_example)
        return by_example

    def _with_rises_as_falls(self, reading: Reading) -> Reading:
        """Mirror every rise of a regressor's value into a fall of the same size.

        The metrics expect the value to fall when an important feature is hidden, but a regressor's
        value may move either way.
        """
        clean_value = self.clean.value[:, None]
        lowered_value = clean_value - (reading.value - clean_value).abs()
        # A regressor's reading holds its value in `native`, and the scaled change in `log_odds`.
        return reading._replace(native=lowered_value, log_odds=-reading.log_odds.abs())


@dataclass(frozen=True)
class _PackedSetup(Setup):
    """This is the setup of a table, a text or a tuple. Only its active places count as features.

    So an example gets the same score with padding and without, whatever else is in its batch.

    Attributes:
        is_active: For each example, whether each place differs from the baseline, (B, features).
    """

    is_active: Tensor

    def soft_masks(self, sign: Sign) -> Tensor:
        return soft_vectors(self.maps, sign)

    def ranks(self, values: Tensor) -> Tensor:
        return ranks(values.masked_fill(~self.is_active, -torch.inf))

    def usable_steps(self, steps: int) -> int:
        return steps

    def counts(self, steps: int) -> Tensor:
        # There are few features, so rounding down would shift the whole curve.
        points = torch.arange(steps + 1, device=self.batch.device)
        return (points * self.is_active.sum(1, keepdim=True) + steps // 2) // steps

    def fractions(self, steps: int) -> Tensor:
        return torch.arange(steps + 1, dtype=torch.float64) / steps


@contextmanager
def metric_inputs(
    judge: Judge, call: Call, attributions: Attributions, needs_images: bool = False
) -> Iterator[Setup]:
    """Check a metric's usual arguments, and run the model on the clean inputs.

    The model stays in eval mode, with autograd off, until the block ends.
    """
    if needs_images:
        batch = Batch.from_call(call, single(judge.input_axes, "input_axes"))
    else:
        batch = any_batch(call, check_input_axes(judge.input_axes))
    explained = _known_explained(judge, call)
    if isinstance(batch, PackedBatch):
        places = Places(batch, attributions)
        # If a model has one column, Captum's methods explain that, and MHE's mask the prediction.
        with _question(judge, call, batch, prefers_column=~places.is_mask) as question:
            clean = question.read_clean()
            yield _PackedSetup(
                question, places.features, places.values, clean, explained, places.is_active
            )
        return
    with _question(judge, call, batch) as question:
        maps = _one_value_per_pixel(attributions, batch)
        yield Setup(question, pixels_of(batch), maps, question.read_clean(), explained)


def ranks(values: Tensor) -> Tensor:
    """Return each feature's rank, from 0 for the highest value, (B, features).

    Among tied features, the earlier one gets the lower rank. Pixels are in row-major order.
    """
    features_by_rank = values.argsort(dim=1, descending=True, stable=True)
    ascending = torch.arange(values.shape[1], device=values.device).expand_as(values)
    return torch.empty_like(features_by_rank).scatter_(1, features_by_rank, ascending)


def nan_where_constant(scores: Tensor, maps: Tensor) -> Tensor:
    """Return the scores with NaN for each constant map, and warn if there is such a map.

    The result has the type and the device of the maps.
    """
    constant = is_constant(maps)
    warn(_CONSTANT_MAP, constant.tolist())
    # The cast comes before the move, because Apple's GPU cannot hold float64.
    scores = scores.to(maps.dtype).to(maps.device)
    return scores.masked_fill(per_map(constant, scores), torch.nan)


def _question(
    judge: Judge, call: Call, batch: Batch, prefers_column: Tensor | bool = False
) -> Question:
    """Return the `Question` that runs the judge's model, reusing what a `SharedModel` knows."""
    if judge.max_examples_per_batch is not None:
        check_integer("max_examples_per_batch", judge.max_examples_per_batch)
    model = judge.forward_func
    output: Output | Score = judge.output
    clean_columns = None
    if isinstance(model, SharedModel):
        output = model.score
        clean_columns = model.clean
        model = model.model
    return Question(
        model,
        replace(call, internal_batch_size=judge.max_examples_per_batch),
        output=output,
        batch=batch,
        dtype=judge.dtype,
        clean_columns=clean_columns,
        prefers_column=prefers_column,
    )


def _one_value_per_pixel(attributions: Attributions, batch: Batch) -> Tensor:
    """Return the attributions at the inputs' size, summed over their channels, (B, pixels)."""
    maps = summed_map(attributions, len(batch), batch.size, batch.axes)
    dtype = torch.float32 if batch.inputs.is_mps else maps.dtype  # Apple's GPU has no float64.
    return maps.to(batch.device, dtype).flatten(1)


def _known_explained(judge: Judge, call: Call) -> dict[str, Reading]:
    """Return the shared readings of the explained images, if the call has the default baseline."""
    if isinstance(judge.forward_func, SharedModel) and call.baselines is None:
        return judge.forward_func.explained
    return {}
