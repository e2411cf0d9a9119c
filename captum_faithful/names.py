"""`python:module:function`, the way to name a model or a method of one's own.

Methods and metrics with options, as they are written: `name:key=value,key=value`.

Optional dependencies.
"""

import ast
import importlib
import re
import sys
from collections.abc import Callable, Mapping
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


def parse_options(name: str, written: str) -> dict[str, Any]:
    """The part after the colon. A value is a Python literal, or else text."""
    options = {}
    for item in re.split(r",(?=\s*\w+\s*=)", written) if written else ():
        key, equals, value = item.partition("=")
        if not equals:
            raise ValueError(f"Write options as {name}:key=value,key=value, not {name}:{written}.")
        key, value = key.strip(), value.strip()
        # A module's name in a Sequential, such as 0.10, only looks like a number.
        options[key] = value if key == "layer" and value[:1].isdigit() else _literal(value)
    return options


def split_label(label: str) -> tuple[str, dict[str, Any]]:
    """The inverse of `labelled`."""
    name, _, written = label.partition(":")
    return name, parse_options(name, written)


def labelled(name: str, options: Mapping[str, Any]) -> str:
    """One spelling for one meaning, whatever the order and spacing in which it was written."""
    pairs = (f"{key}={_spelt(value)}" for key, value in sorted(options.items()))
    return f"{name}:{','.join(pairs)}" if options else name


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (SyntaxError, ValueError):
        return text


def _spelt(value: Any) -> str:
    return (
        value
        if isinstance(value, str) and _literal(value) == value
        else repr(value).replace(", ", ",")
    )


_EXTRAS = {
    "onnx": "onnx",
    "onnxruntime": "onnx",
    "open_clip": "clip",
    "pandas": "pandas",
    "pytorch_grad_cam": "cam",
    "ray": "ray",
    "transformers": "hf",
}


def import_extra(module: str) -> Any:
    """The module, or an error with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise ModuleNotFoundError(
            f"This needs {module}. Install it from a clone of captum-faithful with: "
            f'pip install ".[{_EXTRAS[module]}]"',
            name=module,
        ) from None
