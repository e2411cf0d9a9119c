"""These are the black-box methods that the MHE paper compares against."""

from .rise import RISE
from .sobol import Sobol

__all__ = ["RISE", "Sobol"]
