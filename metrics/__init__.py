"""`captum_metrics`, under a name that it shares with a `metrics/` folder of the user's own."""

import pkgutil

from captum_metrics import *  # noqa: F403
from captum_metrics import __all__ as __all__
from captum_metrics import __version__ as __version__

# Python prefers this package to a folder without an __init__.py, so the user's modules are served
# from here. They win over our functions of the same name.
__path__ = pkgutil.extend_path(__path__, __name__)  # noqa: F405
for _module in pkgutil.iter_modules(__path__):
    globals().pop(_module.name, None)
