"""CoIBA and IBA measure how much information a network needs from each part of an image."""

from captum_common.version import __version__ as __version__

from .explainers import IBA, BottleneckExplanation, CoIBA

__all__ = ["IBA", "BottleneckExplanation", "CoIBA"]
