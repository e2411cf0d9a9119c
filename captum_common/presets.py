"""Presets are frozen dataclasses; a keyword that is given overrides the preset's value."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from .checks import check_choice

Settings = TypeVar("Settings")


def choose_preset(
    presets: Mapping[str, Settings], name: str, keyword: str = "preset", /, **overrides: Any
) -> Settings:
    """The named preset with every override that is not None. One it does not use is an error."""
    preset: Any = presets[check_choice(keyword, name, presets)]
    given = {key: value for key, value in overrides.items() if value is not None}
    for key in given:
        if key not in vars(preset):
            users = [other for other, settings in presets.items() if key in vars(settings)]
            remedy = f"Pass preset={users[0]!r}, or leave it out." if users else "Leave it out."
            raise ValueError(f"This method's preset={name!r} does not use {key}. {remedy}")
    settings: Settings = dataclasses.replace(preset, **given)
    return settings
