"""CoIBA and IBA: what information does a network need from each part of an image?"""

from captum_common.version import __version__ as __version__

from .explainers import IBA, CoIBA
from .explanation import BottleneckExplanation

__all__ = ["IBA", "BottleneckExplanation", "CoIBA"]
