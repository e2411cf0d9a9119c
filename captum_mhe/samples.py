"""What passes between a sampler and an estimator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from captum_common.score.readings import Reading
from captum_common.warnings import FaithfulWarning

from .cells import Cells


@dataclass(frozen=True)
class Trace:
    """Every step of a run. Tensors lead with (examples, steps), or (steps,) for one example."""

    masks: Tensor  # (..., proposals, cells); the proposals of a chain lie side by side
    reading: Reading  # (..., proposals, targets)
    fresh: Tensor  # (..., proposals): it differed from its chain's state, and so cost a query
    accepted: Tensor  # (..., proposals)
    visited: Tensor  # (..., chains, cells): the state after the step
    burn_in: int

    @property
    def distance(self) -> Tensor:
        return self.reading.distance[..., 0]

    @property
    def log_odds(self) -> Tensor:
        return self.reading.log_odds

    @property
    def recorded(self) -> Tensor:
        """Which proposals were accepted after burn-in."""
        return self.accepted & (torch.arange(self.accepted.shape[-2]) >= self.burn_in)[:, None]

    @property
    def chains(self) -> Tensor:
        """Which chain made each proposal."""
        n_proposals, n_chains = self.fresh.shape[-1], self.visited.shape[-2]
        return (torch.arange(n_proposals) * n_chains // n_proposals).expand(self.fresh.shape)

    def on_host(self) -> "Trace":
        return replace(self, masks=self.masks.cpu(), visited=self.visited.cpu())

    def of(self, example: int | list[int]) -> "Trace":
        steps = (self.fresh[example], self.accepted[example], self.visited[example])
        return Trace(self.masks[example], self.reading.at(example), *steps, self.burn_in)


class Samples(NamedTuple):
    """The masks of one stage, with their readings."""

    cells: Cells
    masks: Tensor  # (examples, n, cells)
    reading: Reading  # (examples, n, targets)
    history: Trace | None = None  # if chains made them
    groups: Tensor | None = None  # (n,): which masks were drawn alike, if not all

    @classmethod
    def of_trace(cls, cells: Cells, trace: Trace, groups: Tensor | None = None) -> "Samples":
        reading = trace.reading.map(lambda part: part.flatten(1, 2))
        return cls(cells, trace.masks.flatten(1, 2), reading, trace, groups)

    @property
    def trace(self) -> Trace:
        assert self.history is not None, "this estimator needs chains"
        return self.history

    def of_target(self, target: int) -> "Samples":
        """What an estimator gets: readings of shape (examples, n)."""
        return self._replace(reading=self.reading.at(..., target))

    def of(self, examples: list[int]) -> "Samples":
        trace = self.history and self.history.of(examples)
        return Samples(
            self.cells, self.masks[examples], self.reading.at(examples), trace, self.groups
        )

    def queries_of(self, example: int) -> "Samples":
        """One example's masks, (n, cells), without those that cost no query."""
        trace = self.history and self.history.of(example)
        asked = slice(None) if trace is None else trace.fresh.flatten()
        reading = self.reading.at(example, asked)
        return Samples(self.cells, self.masks[example][asked], reading, trace, self.groups)


class Estimate(NamedTuple):
    """One example's maps, (n, 1 or C, ...) at any resolution and scale.

    The first is from all the samples. Any others are the replicates of `estimators.jackknife`.
    """

    maps: Tensor
    effects: Tensor | None = None  # for (+) and against (-) the target, shaped like one map
    doubts: tuple[FaithfulWarning, ...] = ()
    is_exact: bool = False  # then the maps are in [0, 1] already, and their lowest may well matter


Estimator = Callable[..., list[Estimate]]  # from a batch's stages to each example's estimate


def one_by_one(estimator: Callable[..., Estimate]) -> Estimator:
    """For an estimator that takes one example's queries."""

    def each(stages: Sequence[Samples], **options: Any) -> list[Estimate]:
        examples = range(len(stages[0].masks))
        return [estimator([s.queries_of(one) for s in stages], **options) for one in examples]

    return each
