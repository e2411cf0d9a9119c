"""Methods and metrics with options, as they are written: `name:key=value,key=value`."""

import ast
import re
from collections.abc import Mapping
from typing import Any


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
