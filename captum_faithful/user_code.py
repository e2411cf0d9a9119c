"""`python:module:function`, the way to name a model or a method of one's own."""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def find_function(name: str) -> Callable[..., Any]:
    """`module:function`, where the module may lie in the current folder."""
    module_name, _, function_name = name.rpartition(":")
    module_name = module_name.removesuffix(".py")
    if not module_name:
        raise ValueError(f"Name your own code as python:module:function, not python:{name}.")
    if str(Path.cwd()) not in sys.path:  # as `python -m` would
        sys.path.insert(0, str(Path.cwd()))
    function = getattr(importlib.import_module(module_name), function_name, None)
    if not callable(function):
        raise ValueError(f"The module {module_name} has no function or class {function_name!r}.")
    return function
