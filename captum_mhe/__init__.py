"""The MHE family makes black-box maps that reproduce a model's confidence."""

from captum_common.version import __version__ as __version__

from .explainers import MHE, MHEe, MHEPro
from .explanation import MHEExplanation
from .fit import fit_confidence
from .layer import LayerMHE
from .llm import LLMAttribution

__all__ = [
    "MHE",
    "LLMAttribution",
    "LayerMHE",
    "MHEExplanation",
    "MHEPro",
    "MHEe",
    "fit_confidence",
]
