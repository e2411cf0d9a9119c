"""A preset is a frozen record of numbers. A keyword that is given overrides the preset's value."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from .checks import check_choice

Preset = TypeVar("Preset")
UNUSED: Any = NotImplemented  # the value of a keyword that a preset has no use for


def keyword(check: Callable[..., object] | None = None, **limits: Any) -> Any:
    """A field that the user may override, and how their value is checked."""
    return dataclasses.field(default=UNUSED, metadata={"check": check and partial(check, **limits)})


def choose_preset(
    presets: Mapping[str, Preset], name: str, *, option: str = "preset", **overrides: object
) -> Preset:
    """Return the named preset, with each override that is not None. An unused one is an error."""
    preset: Any = presets[check_choice(option, name, presets)]
    checks = {f.name: f.metadata["check"] for f in dataclasses.fields(preset) if f.metadata}
    given = {key: value for key, value in overrides.items() if value is not None}
    for key, value in given.items():
        if getattr(preset, key) is UNUSED:
            users = [other for other, own in presets.items() if getattr(own, key) is not UNUSED]
            remedy = f"Pass preset={users[0]!r}, or leave it out." if users else "Leave it out."
            raise ValueError(f"This method's preset={name!r} does not use {key}. {remedy}")
        if checks[key]:
            checks[key](key, value)
    return dataclasses.replace(preset, **given)
