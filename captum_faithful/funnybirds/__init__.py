"""The FunnyBirds protocols (Hesse, Schaub-Meyer and Roth, ICCV 2023)."""

from .protocols import FunnyBirdsScores
from .run import evaluate_funnybirds

__all__ = ["FunnyBirdsScores", "evaluate_funnybirds"]
