"""A method with options, as it is written: `mhe` or `mhe:preset=paper,grid_size=(4,8)`."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..options import labelled, parse_options
from .table import METHODS, Method


@dataclass(frozen=True)
class Variant:
    name: str
    method: Method
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return labelled(self.name, self.options)

    def split_options(self, **offers: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Those of the constructor, with the offers that it takes, and those of `attribute`."""
        accepted = self.method.constructor_keywords()
        construction = {k: v for k, v in {**offers, **self.options}.items() if k in accepted}
        return construction, {k: v for k, v in self.options.items() if k not in accepted}


def parse_variant(text: str) -> Variant:
    if own := re.fullmatch("(python:[^:]*(?::[^:]*)?):?(.*)", text):
        return Variant(own[1], Method(own[1], batches=False), parse_options(own[1], own[2]))
    wanted, _, written = text.partition(":")
    name = find_name(wanted)
    if name is None:
        close = difflib.get_close_matches(wanted.lower(), METHODS, n=1)
        hint = f"The closest is {close[0]}." if close else f"Choose from: {', '.join(METHODS)}."
        hint = "Separate methods by spaces." if "," in wanted else hint
        raise ValueError(f"There is no method {wanted!r}. {hint}")
    return Variant(name, METHODS[name], parse_options(name, written))


def find_name(wanted: str) -> str | None:
    """The table's name for one that may differ in case and hyphens, such as Grad-CAM."""

    def plain(name: str) -> str:
        return re.sub("[-_]", "", name.lower())

    return (
        wanted
        if wanted in METHODS
        else next((n for n in METHODS if plain(n) == plain(wanted)), None)
    )
