"""The bridge between the sampler, which sees cells, and the model, which sees images."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from captum_common.classifier import Classifier

from .chains import Trace, run_chains
from .distances import distance
from .layouts import Layout
from .metropolis import Generators, Kernel, State


class Stage(NamedTuple):
    layout: Layout
    trace: Trace


@dataclass(frozen=True)
class MaskScorer:
    """Runs chains for a group of examples, whose masks share forward passes."""

    classifier: Classifier
    examples: Tensor  # (E,)
    clean: Tensor  # (E, classes), log-odds
    targets: Tensor  # (E, k)
    distance: str
    generators: Generators
    on_queries: Callable[[int], object]

    @property
    def clean_log_odds(self) -> Tensor:
        """(E, k), of the targets."""
        return self.clean.gather(1, self.targets)

    def run(
        self,
        layout: Layout,
        kernel: Kernel,
        *,
        n_chains: int,
        n_steps: int,
        burn_in: int,
        n_proposals: int = 1,
        keep_adapting: bool = False,
    ) -> Stage:
        """Run chains from the full mask, which is the clean image and so needs no query."""
        shape = (len(self.examples), n_chains)
        start = State(
            torch.ones(*shape, layout.n_cells, dtype=torch.bool),
            torch.zeros(shape, dtype=torch.float64),
            self.clean_log_odds[:, None].expand(*shape, -1),
        )
        trace = run_chains(
            start,
            kernel,
            partial(self._evaluate, layout, n_proposals),
            self.generators,
            n_steps=n_steps,
            burn_in=burn_in,
            n_proposals=n_proposals,
            keep_adapting=keep_adapting,
        )
        return Stage(layout, trace)

    def _evaluate(self, layout: Layout, n_proposals: int, masks: Tensor, wanted: Tensor) -> State:
        distances = torch.zeros(wanted.shape, dtype=torch.float64)
        log_odds = torch.zeros(*wanted.shape, self.targets.shape[1], dtype=torch.float64)
        members, columns = wanted.nonzero(as_tuple=True)
        if len(members):
            cells = masks[wanted].to(self.classifier.images.device, self.classifier.dtype)
            scores = self.classifier.score_masked(
                lambda rows: layout.render(cells[rows], columns[rows] // n_proposals),
                self.examples[members],
            )
            targets, clean = self.targets[members], self.clean[members]
            distances[wanted] = distance(self.distance, scores.sigmoid(), clean.sigmoid(), targets)
            log_odds[wanted] = scores.gather(1, targets)
        self.on_queries(wanted.numel())
        return State(masks, distances, log_odds)
