"""This module turns names that are written as text into what they stand for.

- A label names a method or a metric with its options, as in `mhe:preset=paper,grid_size=(4,8)`.
- `python:module:function` names a user's own code.
- An optional dependency is imported by its name, at the moment when it is needed.
"""

import ast
import importlib
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

# A comma separates two options only if `key=` follows it, so a value may be a tuple.
_OPTION_SEPARATOR = re.compile(r",(?=\s*\w+\s*=)")
_LOWER_CASE_BOOLEANS = {"true": True, "false": False}
# Each optional module is installed by one of this package's pip extras.
_EXTRA_OF_MODULE = {
    "onnx": "onnx",
    "onnxruntime": "onnx",
    "open_clip": "clip",
    "pandas": "pandas",
    "pytorch_grad_cam": "cam",
    "ray": "ray",
    "transformers": "hf",
}


def make_label(name: str, options: Mapping[str, Any]) -> str:
    """Return `name:key=value,key=value`. The keys are sorted, so equal options give one label."""
    if not options:
        return name
    pairs = [f"{key}={_format_value(value)}" for key, value in sorted(options.items())]
    return f"{name}:{','.join(pairs)}"


def split_label(label: str) -> tuple[str, dict[str, Any]]:
    """Return the name and the options in a label."""
    name, _, options_text = label.partition(":")
    return name, parse_options(name, options_text)


def parse_options(name: str, text: str) -> dict[str, Any]:
    """Return the options in `key=value,key=value`. The name is only for the error message."""
    if not text:
        return {}
    options = {}
    for pair in _OPTION_SEPARATOR.split(text):
        if "=" not in pair:
            raise ValueError(f"Write options as {name}:key=value,key=value, not {name}:{text}.")
        key, value = (part.strip() for part in pair.split("=", maxsplit=1))
        # A layer inside a Sequential has a name such as 0.10, which only looks like a number.
        is_numbered_layer = key == "layer" and value[:1].isdigit()
        options[key] = value if is_numbered_layer else _parse_value(value)
    return options


def find_function(name: str) -> Callable[..., Any]:
    """Import and return `module:function`. The module may be in the current folder."""
    module_name, _, function_name = name.rpartition(":")
    module_name = module_name.removesuffix(".py")
    if not module_name:
        raise ValueError(f"Name your own code as python:module:function, not python:{name}.")
    # `python -m` puts the current folder on the path, but an installed command does not.
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    module = importlib.import_module(module_name)
    function = getattr(module, function_name, None)
    if not callable(function):
        raise ValueError(f"The module {module_name} has no function or class {function_name!r}.")
    return function


def import_extra(module: str) -> Any:
    """Import an optional dependency, or raise an error with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:  # The module is there, but something that it imports is not.
            raise
        raise ModuleNotFoundError(
            f"This needs {module}. Install it from a clone of captum-faithful with: "
            f'pip install ".[{_EXTRA_OF_MODULE[module]}]"',
            name=module,
        ) from None


def _parse_value(text: str) -> object:
    """Return the Python literal that the text spells, or else the text itself."""
    if text in _LOWER_CASE_BOOLEANS:
        return _LOWER_CASE_BOOLEANS[text]
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return text


def _format_value(value: object) -> str:
    """Return text that `_parse_value` turns back into this value, without needless quotes."""
    if isinstance(value, str) and _parse_value(value) == value:
        return value
    return repr(value).replace(", ", ",")
