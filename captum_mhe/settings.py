"""What all the presets have in common: a budget, a grid, chains, and checks on their values."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from torch import Tensor

from captum_common.checks import check_choice, check_flag, check_integer, check_positive

from .distances import DISTANCES
from .evidence import Queries
from .layouts import Grid, GridSize, Segments
from .scorer import MaskScorer, Stage

Warn = Callable[[str], None]

_CHECKS: dict[str, Callable[[str, Any], object]] = {
    "n_samples": check_integer,
    "n_chains": check_integer,
    "n_proposals": check_integer,
    "n_stages": check_integer,
    "burn_in": partial(check_integer, minimum=0),
    "epsilon": check_positive,
    "beta": partial(check_positive, maximum=1),
    "compact": check_flag,
    "fit": check_flag,
    "distance": partial(check_choice, choices=DISTANCES),
    "proposal": partial(check_choice, choices=("flip", "random")),
}


@dataclass(frozen=True, kw_only=True)
class Settings(ABC):
    """The fields are the keywords that a preset uses. None stands for a value chosen per run."""

    n_samples: int
    grid_size: GridSize
    n_chains: int = 8
    n_proposals: int = 1

    # The clean image, the probe for channels-last, the baseline and the explained image.
    FIXED_QUERIES: ClassVar[int] = 4
    USES_REJECTED_MASKS: ClassVar[bool] = False
    # The regression's prior: how far an effect reaches, in cells, and how noisy the scores are.
    LENGTH_SCALE: ClassVar[float] = 0.5
    NOISE: ClassVar[float] = 0.5

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in _CHECKS and value is not None:
                _CHECKS[name](name, value)

    @abstractmethod
    def sample(self, scorer: MaskScorer, cells: Grid | Segments) -> list[Stage]:
        """Run the chains."""

    @abstractmethod
    def maps(self, stages: Sequence[Queries], effects: Tensor, warn: Warn) -> Tensor:
        """The unscaled map for each row of `fold_weights`, at any resolution.

        `effects` are the regression's, in the same rows.
        """

    @property
    def fit_queries(self) -> int:
        """The part of `n_samples` that is kept for `fit_confidence`."""
        return 0

    def schedule(self, n_stages: int = 1) -> dict[str, Any]:
        """The chains' share of `n_samples` in one stage, as keywords of `MaskScorer.run`."""
        per_step = n_stages * self.n_chains * self.n_proposals
        reserved = self.FIXED_QUERIES + self.fit_queries
        n_steps = max(self.n_samples - reserved, 0) // per_step
        burn_in = getattr(self, "burn_in", None)
        if burn_in is None:
            burn_in = min(200, n_steps // 5)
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
