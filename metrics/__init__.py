"""This package offers `captum_metrics` under the shorter name `metrics`.

Many projects have a `metrics/` folder of their own, whose modules must stay importable.
"""

import pkgutil

from captum_metrics import *  # noqa: F403
from captum_metrics import __all__ as __all__
from captum_metrics import __version__ as __version__

# Python prefers this package to a user's folder that has no __init__.py. Adding that folder to the
# package's path lets the user's modules be imported all the same.
__path__ = pkgutil.extend_path(__path__, __name__)  # noqa: F405

# If a user's module has the name of one of our functions, `from metrics import name` must give the
# module, so the function is removed.
for _module in pkgutil.iter_modules(__path__):
    globals().pop(_module.name, None)
