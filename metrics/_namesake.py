"""Sharing the name `metrics` with a user's own `metrics/` folder.

Python prefers this package to a folder without an `__init__.py`, wherever that folder is on the
path. So the user's modules are served from here, and win over ours of the same name.
"""

import importlib
import pkgutil
from typing import Any


def make_room(namespace: dict[str, Any]) -> None:
    ours = list(namespace["__path__"])
    theirs = [path for path in pkgutil.extend_path(ours, "metrics") if path not in ours]
    namespace["__path__"] = [*ours, *theirs]
    alias = importlib.import_module("captum_metrics")
    namespace.update({name: getattr(alias, name) for name in alias.__all__})  # the same objects
    for module in pkgutil.iter_modules(theirs):
        if module.name in alias.__all__:
            del namespace[module.name]
