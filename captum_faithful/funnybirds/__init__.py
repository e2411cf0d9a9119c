"""This package runs the FunnyBirds protocols (Hesse, Schaub-Meyer and Roth, ICCV 2023).

FunnyBirds are rendered birds whose class is decided by five parts. Each is also rendered without
its parts, so a map can be compared with what the model really needs.
"""

from .protocols import FunnyBirdsScores
from .run import evaluate_funnybirds

__all__ = ["FunnyBirdsScores", "evaluate_funnybirds"]
