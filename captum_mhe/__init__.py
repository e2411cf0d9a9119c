"""The MHE family makes black-box maps that reproduce a model's confidence."""

from captum_common.version import __version__ as __version__

from .explainers import MHE, MHEe, MHEPro
from .explanation import MHEExplanation
from .fit import fit_confidence

__all__ = ["MHE", "MHEExplanation", "MHEPro", "MHEe", "fit_confidence"]
