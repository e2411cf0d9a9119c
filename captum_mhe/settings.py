"""The numbers that a preset holds. `MHE.attribute` describes those that are its keywords."""

from dataclasses import dataclass
from typing import Any

from captum_common.checks import check_choice, check_flag, check_integer, check_positive
from captum_common.presets import UNUSED, keyword
from captum_common.scores import DISTANCES

from .cells import GridSize

_FIXED_QUERIES = (
    4  # the clean image, the probe for channels-last, the baseline, the explained image
)
_LONGEST_BURN_IN = 200


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None stands for a value that is chosen per run."""

    n_samples: int = keyword(check_integer)
    grid_size: GridSize = keyword()
    n_chains: int = keyword(check_integer)
    n_proposals: int = keyword(check_integer)
    n_stages: int = keyword(check_integer)
    epsilon: float = keyword(check_positive)
    distance: str | None = keyword(check_choice, choices=DISTANCES)
    beta: float = keyword(check_positive, maximum=1)
    burn_in: int | None = keyword(check_integer, minimum=0)
    proposal: str = keyword(check_choice, choices=("flip", "random"))
    compact: bool = keyword(check_flag)
    fit: bool = keyword(check_flag)
    # The regression's prior: how far an effect reaches, in cells, and how noisy the scores are.
    length_scale: float = 0.5
    noise: float = 0.5
    threshold: float = UNUSED  # the effect that is half kept, relative to the effects' RMS

    @property
    def fit_queries(self) -> int:
        """The part of `n_samples` that is kept for `fit_confidence`."""
        return min(12, self.n_samples // 8) if self.fit is not UNUSED and self.fit else 0

    def schedule(self, n_stages: int = 1) -> dict[str, Any]:
        """The chains' share of `n_samples` in one stage, as keywords of `run_stage`."""
        per_step = n_stages * self.n_chains * self.n_proposals
        reserved = _FIXED_QUERIES + self.fit_queries
        n_steps = max(self.n_samples - reserved, 0) // per_step
        burn_in = self.burn_in
        if burn_in is None or burn_in is UNUSED:
            burn_in = min(_LONGEST_BURN_IN, n_steps // 5)
        if n_steps <= burn_in:
            raise ValueError(
                f"n_samples={self.n_samples} leaves no step to record: {self.n_chains} chains with "
                f"a burn-in of {burn_in} steps each need {reserved + per_step * (burn_in + 1)} or "
                "more. Raise n_samples, or lower n_chains or burn_in."
            )
        return {
            "n_chains": self.n_chains,
            "n_proposals": self.n_proposals,
            "n_steps": n_steps,
            "burn_in": burn_in,
        }
