"""This module defines what passes between the model, a sampler and an estimator.

A *sampler* chooses masks, and asks the `Oracle` what the model makes of them. It returns `Samples`,
one set for each of its stages. An *estimator* turns those into an `Estimate` for each example.
Neither of them sees the model or the inputs. The model's answers reach them as a `Reading`, which
holds the target's log-odds and a few related numbers.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from captum_common.arguments import precise_device
from captum_common.batch import Batch
from captum_common.features import Features
from captum_common.question import Question
from captum_common.score.readings import Reading, joined
from captum_common.warnings import FaithfulWarning

from .fills import fills_in_turn
from .metropolis import Generators, Trace

# With up to this many features, masks repeat often enough for their answers to be remembered.
_FEW_FEATURES = 20


class Masking(Protocol):
    """A masking turns masks into a model's inputs. `Features` and RISE's masks implement it."""

    def apply(self, masks: Tensor, batch: Batch) -> Tensor:
        """Return the model's inputs under these vectors."""


class Oracle:
    """The oracle tells a sampler what the model makes of its masks, for a few examples at once.

    Attributes:
        clean: The reading of the clean inputs, (examples, targets).
        generators: One random generator for each example.
        device: The device for a sampler's masks, and for other tensors as large as the masks.
    """

    def __init__(
        self,
        question: Question,
        clean: Reading,
        blank: Reading | None,
        generators: Generators,
        count_queries: Callable[[int], object],
    ) -> None:
        self.clean = clean
        self.generators = generators
        self.device = precise_device(question.batch.inputs)
        self._blank = blank
        self._question = question
        self._count_queries = count_queries
        # The key is the number of features, since a sampler's stages may use different grids.
        self._memories: dict[int, _Memory] = {}

    @property
    def n_examples(self) -> int:
        return len(self.generators)

    @property
    def blank(self) -> Reading:
        """Return the reading of the baselines, with every feature hidden, (examples, targets)."""
        assert self._blank is not None, "this sampler needs the reading of the bare baselines"
        return self._blank

    def clean_copies(self, n_copies: int) -> Reading:
        """Return the clean reading repeated `n_copies` times, (examples, n_copies, targets)."""
        return self.clean.map(lambda field: field[:, None].repeat(1, n_copies, 1))

    def with_each_fill(self) -> Iterator["Oracle"]:
        """Yield an oracle for each of the fills that take turns (see `fills.py`), for ever."""
        batch = self._question.batch
        for fill in fills_in_turn(batch, self.generators):
            oracle = self
            if fill is not batch.baselines:
                # The answers that this oracle remembers hold for its own fill alone.
                oracle = copy.copy(self)
                oracle._question = self._question.with_baselines(fill)
                oracle._memories = {}
            yield oracle

    def ask_with_gradient(
        self, masking: Masking, masks: Tensor, columns: Tensor, rival_share: float
    ) -> tuple[Reading, Tensor]:
        """Do as `ask` does, and also return the gradient of the log-odds by the masks.

        `columns`, (n,), says for each of an example's masks which target is differentiated.
        `rival_share` is that of `Question.read_with_gradient`.
        """
        batch = self._question.batch
        examples = batch.examples.repeat_interleave(len(columns))

        def make_rows(rows: slice, chunk: Tensor) -> Tensor:
            self._count_queries(len(chunk))
            return masking.apply(chunk, batch.for_rows(examples[rows]))

        flat_masks = masks.flatten(0, 1).to(batch.device, batch.dtype)
        reading, gradient = self._question.read_with_gradient(
            flat_masks, make_rows, examples, columns.repeat(self.n_examples), rival_share
        )
        # A mask at which the model has no finite gradient teaches nothing.
        is_finite = gradient.isfinite().all(1, keepdim=True)
        gradient = gradient.where(is_finite, 0).to(masks.device).to(masks.dtype)
        return reading.map(lambda field: field.unflatten(0, masks.shape[:2])), gradient.view_as(
            masks
        )

    def ask(self, masking: Masking, masks: Tensor, is_needed: Tensor | None = None) -> Reading:
        """Return the readings of masks (examples, n, features), as (examples, n, targets).

        A mask for which `is_needed` is false costs no query, and gets the clean input's reading.
        """
        if is_needed is None:
            is_needed = torch.ones(masks.shape[:2], dtype=torch.bool)
        readings = self.clean_copies(masks.shape[1])
        examples, mask_numbers = map(torch.from_numpy, is_needed.numpy().nonzero())
        if len(examples) == 0:
            return readings

        needed_masks = masks[examples, mask_numbers]
        if masks.dtype == torch.bool and masks.shape[-1] <= _FEW_FEATURES:
            answers = self._recall(masking, needed_masks, examples)
        else:
            answers = self._query(masking, needed_masks, examples)
        for field, answered_field in zip(readings, answers, strict=True):
            field[examples, mask_numbers] = answered_field
        return readings

    def _query(self, masking: Masking, masks: Tensor, examples: Tensor) -> Reading:
        """Run the model once for each mask. `masks[i]` is applied to the example `examples[i]`."""
        batch = self._question.batch

        def make_rows(rows: slice) -> Tensor:
            chunk = masks[rows].to(batch.device, batch.dtype)
            self._count_queries(len(chunk))
            return masking.apply(chunk, batch.for_rows(examples[rows]))

        return self._question.read_altered(make_rows, examples)

    def _recall(self, masking: Masking, masks: Tensor, examples: Tensor) -> Reading:
        """Do as `_query` does, but run the model only on masks that it has not seen yet.

        A pair of an example and a mask is coded as one integer. Its low bits are the mask, and the
        bits above them are the example's number.
        """
        n_features = masks.shape[1]
        n_possible_masks = 2**n_features
        bit_values = 2 ** torch.arange(n_features)
        if n_features not in self._memories:
            # The answers to the full mask and to the empty one are known from the start.
            empty_codes = n_possible_masks * torch.arange(self.n_examples)
            full_codes = empty_codes + n_possible_masks - 1
            self._memories[n_features] = _Memory(
                torch.cat([full_codes, empty_codes]), joined([self.clean, self.blank])
            )
        memory = self._memories[n_features]

        codes = n_possible_masks * examples + (masks.cpu() * bit_values).sum(1)
        new_codes = codes[~torch.isin(codes, memory.codes)].unique()
        if len(new_codes) > 0:
            new_masks = (new_codes[:, None] & bit_values) > 0
            memory.add(new_codes, self._query(masking, new_masks, new_codes // n_possible_masks))
        return memory.look_up(codes)


class _Memory:
    """This keeps readings under integer codes."""

    def __init__(self, codes: Tensor, readings: Reading) -> None:
        self.codes = codes
        self._readings = readings

    def add(self, codes: Tensor, readings: Reading) -> None:
        self.codes = torch.cat([self.codes, codes])
        self._readings = joined([self._readings, readings])

    def look_up(self, codes: Tensor) -> Reading:
        sorted_codes, order = self.codes.sort()
        return self._readings.at(order[torch.searchsorted(sorted_codes, codes)])


class Samples(NamedTuple):
    """Samples are the masks of one stage of a sampler, with the model's answers.

    Attributes:
        features: What the masks keep or hide.
        masks: The masks, (examples, n, features).
        reading: The answers, (examples, n, targets).
        history: The trace of the chains, if chains made the masks.
        cohorts: A number for each mask, (n,), which is the same for masks that were drawn from the
            same distribution. It is None if all the masks share one distribution.
        gradients: The gradient of the log-odds by each mask, if it was asked for.
        columns: The target that each of those gradients belongs to, (n,).
    """

    features: Features
    masks: Tensor
    reading: Reading
    history: Trace | None = None
    cohorts: Tensor | None = None
    gradients: Tensor | None = None
    columns: Tensor | None = None

    @classmethod
    def from_trace(
        cls, features: Features, trace: Trace, cohorts: Tensor | None = None
    ) -> "Samples":
        """Return the trace's proposals as samples, with the axes (steps, proposals) merged."""
        reading = trace.reading.map(lambda field: field.flatten(1, 2))
        return cls(features, trace.masks.flatten(1, 2), reading, trace, cohorts)

    @property
    def trace(self) -> Trace:
        assert self.history is not None, "this estimator needs samples that chains have made"
        return self.history

    def for_target(self, column: int) -> "Samples":
        """Return the samples with one target's readings, (examples, n), as estimators take them.

        A mask's reading covers every target, but its gradient only one. So if there are gradients,
        only this target's masks are returned, and they are no longer the steps of a trace.
        """
        reading = self.reading.at(..., column)
        if self.gradients is None or self.columns is None:
            return self._replace(reading=reading)
        is_own = torch.from_numpy((self.columns == column).numpy().nonzero()[0])
        return Samples(
            self.features,
            self.masks[:, is_own],
            reading.at(slice(None), is_own),
            gradients=self.gradients[:, is_own],
        )

    def select(self, examples: int | list[int]) -> "Samples":
        """Return the samples of some examples. A single number drops the examples' axis."""
        return self._replace(
            masks=self.masks[examples],
            reading=self.reading.at(examples),
            history=None if self.history is None else self.history.select(examples),
            gradients=None if self.gradients is None else self.gradients[examples],
        )

    def queries_of(self, example: int) -> "Samples":
        """Return those of one example's samples that cost a query.

        A chain may propose the very mask that it has already, and the model is not asked again.
        """
        samples = self.select(example)
        if samples.history is None:
            return samples
        fresh = samples.history.fresh.flatten()
        return samples._replace(masks=samples.masks[fresh], reading=samples.reading.at(fresh))


class Estimate(NamedTuple):
    """An estimate is one example's map, with what is needed to judge it.

    Attributes:
        maps: Compact maps (see `Features`), whose values may have any range. The first is from all
            the samples. Any others are from subsets, in the order of `diagnostics.fold_weights`.
        effects: Compact maps of the evidence for (+) and against (-) the target, in the same order.
        doubts: The warnings that the user should get about this example.
    """

    maps: Tensor
    effects: Tensor | None = None
    doubts: tuple[FaithfulWarning, ...] = ()


Sampler = Callable[[Oracle], list[Samples]]
Estimator = Callable[[Sequence[Samples]], list[Estimate]]
# This simpler kind of estimator takes one example's stages, which lack the examples' axis.
ExampleEstimator = Callable[[Sequence[Samples]], Estimate]


def one_by_one(estimator: ExampleEstimator) -> Estimator:
    """Turn an estimator of one example into an estimator of a batch."""

    def estimate_each(stages: Sequence[Samples]) -> list[Estimate]:
        n_examples = len(stages[0].masks)
        return [
            estimator([stage.queries_of(example) for stage in stages])
            for example in range(n_examples)
        ]

    return estimate_each
