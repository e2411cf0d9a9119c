"""The numbers that a preset holds. `MHE.attribute` describes those that are its keywords."""

from dataclasses import dataclass
from typing import Any

import torch

from captum_common.checks import check_choice, check_flag, check_integer, check_positive
from captum_common.explainer import UNUSED, keyword
from captum_common.score.readings import DISTANCES

from .cells import GridSize

_ROUNDS, _FEWEST_CHAINS, _SMALLEST_ROUND = 10, 4, 12
_LONGEST_BURN_IN = 200


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None stands for a value that is chosen per run."""

    n_samples: int = keyword(check_integer)
    grid_size: GridSize = keyword()
    n_chains: int | None = keyword(check_integer)
    n_proposals: int = keyword(check_integer)
    n_stages: int = keyword(check_integer)
    epsilon: float = keyword(check_positive)
    distance: str | None = keyword(check_choice, choices=DISTANCES)
    beta: float = keyword(check_positive, maximum=1)
    burn_in: int | None = keyword(check_integer, minimum=0)
    proposal: str = keyword(check_choice, choices=("flip", "random"))
    compact: bool = keyword(check_flag)
    fit: bool = keyword(check_flag)
    # The clean image twice, the baseline, and the explained image.
    fixed_queries: int = 4
    # The regression expects effects that are smooth at these (length in cells, variance) pairs.
    scales: tuple[tuple[float, float], ...] = ((0.36, 1.0), (0.8, 0.5), (2.0, 0.2))
    opposition: bool = False  # whether evidence against the target stays in the map
    # The fast rounds' own.
    lengths: tuple[float, float] = UNUSED  # of the masks' blobs in cells, first stage and last
    guidance: tuple[float, float] = UNUSED  # the guide's weight against the noise, early and late
    carry: float = UNUSED  # how much of a chain's noise its next proposal keeps
    threshold: tuple[float, float] = UNUSED  # bounds the half-kept effect, in the effects' RMS

    @property
    def fit_queries(self) -> int:
        """The part of `n_samples` that is kept for `fit_confidence`."""
        return min(24, self.n_samples // 8) if self.fit is not UNUSED and self.fit else 0

    @property
    def round_size(self) -> int:
        return (self.n_chains or self.rounds()[0]) * self.n_proposals

    def rounds(self) -> tuple[int, list[tuple[int, float, int]]]:
        """The fast presets' chains, and for each round its stage, its blobs' length, its steps."""
        n_stages = 1 if self.n_stages is UNUSED else self.n_stages
        reserved = self.fixed_queries + self.fit_queries
        queries = max(self.n_samples - reserved, 0)
        n_rounds = max(min(_ROUNDS, queries // _SMALLEST_ROUND), n_stages)
        n_chains = self.n_chains or max(queries // (n_rounds * self.n_proposals), _FEWEST_CHAINS)
        n_steps = queries // (n_chains * self.n_proposals)
        if n_steps < n_stages or queries < 2 * _FEWEST_CHAINS:
            fewest = max(n_stages * n_chains * self.n_proposals, 2 * _FEWEST_CHAINS)
            raise ValueError(
                f"n_samples={self.n_samples} leaves no step for the chains, which need "
                f"{reserved + fewest} or more. Raise n_samples, or lower n_chains."
            )
        rounds, (first, last) = [], self.lengths
        for index, steps in enumerate(torch.arange(n_steps).tensor_split(min(n_rounds, n_steps))):
            stage = index * n_stages // min(n_rounds, n_steps)
            share = stage / (n_stages - 1) if n_stages > 1 else 1
            rounds.append((stage, first * (last / first) ** share, len(steps)))
        return n_chains, rounds

    def schedule(self, n_stages: int = 1) -> dict[str, Any]:
        """The paper's chains' share of `n_samples` in one stage, as keywords of `run_stage`."""
        assert self.n_chains is not None
        per_step = n_stages * self.n_chains * self.n_proposals
        n_steps = max(self.n_samples - self.fixed_queries, 0) // per_step
        burn_in = self.burn_in
        if burn_in is None:
            burn_in = min(_LONGEST_BURN_IN, n_steps // 5)
        if n_steps <= burn_in:
            raise ValueError(
                f"n_samples={self.n_samples} leaves no step to record: {self.n_chains} chains with "
                f"a burn-in of {burn_in} steps each need "
                f"{self.fixed_queries + per_step * (burn_in + 1)} or more. "
                "Raise n_samples, or lower n_chains or burn_in."
            )
        return {
            "n_chains": self.n_chains,
            "n_proposals": self.n_proposals,
            "n_steps": n_steps,
            "burn_in": burn_in,
        }
