"""The presets of CoIBA and IBA. A paper preset's values never change."""

from dataclasses import dataclass
from typing import ClassVar

from captum_common.checks import check_choice, check_integer, check_positive


@dataclass(frozen=True, kw_only=True)
class Settings:
    beta: float
    n_updates: int
    n_noise_samples: int
    lr: float

    START: ClassVar[float] = 5.0  # of every gate
    PER_CHANNEL: ClassVar[bool] = False
    AVERAGED_SHARE: ClassVar[float] = 0.0  # of the updates, the last ones, whose maps are averaged

    def __post_init__(self) -> None:
        check_positive("beta", self.beta)
        check_positive("lr", self.lr)
        check_integer("n_updates", self.n_updates)
        check_integer("n_noise_samples", self.n_noise_samples)

    @property
    def bounds_all_layers(self) -> bool:
        return False


@dataclass(frozen=True, kw_only=True)
class PaperCoIBA(Settings):
    beta: float = 1.0
    n_updates: int = 9  # the authors run ten iterations, but read the map before the last update
    n_noise_samples: int = 10
    lr: float = 1.0
    bound: str = "first"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("bound", self.bound, ("first", "all"))

    @property
    def bounds_all_layers(self) -> bool:
        return self.bound == "all"


@dataclass(frozen=True, kw_only=True)
class FastCoIBA(PaperCoIBA):
    """From 5, the first updates only lower all the gates alike, so this starts lower. Averaging
    the last maps evens out the single noise sample."""

    n_updates: int = 7
    n_noise_samples: int = 1

    START: ClassVar[float] = 2.0
    AVERAGED_SHARE: ClassVar[float] = 0.5


@dataclass(frozen=True, kw_only=True)
class PaperIBA(Settings):
    beta: float = 10.0
    n_updates: int = 9
    n_noise_samples: int = 10
    lr: float = 1.0

    PER_CHANNEL: ClassVar[bool] = True


@dataclass(frozen=True, kw_only=True)
class FastIBA(PaperIBA):
    n_noise_samples: int = 1
