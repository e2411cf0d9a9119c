"""Models, methods and data sets by name, and their evaluation: what the command line is made of."""

import lazy_loader

from captum_common.version import __version__ as __version__

# The names in __init__.pyi are imported on first use, so that `--help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
