"""The table of methods by name. Reading it imports none of them."""

import ast
import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Method:
    factory: str | Callable[..., Any]  # from a model to an explainer, or "module:name" of that
    for_transformers: bool = False

    @property
    def default_model(self) -> str:
        return "vit-base" if self.for_transformers else "resnet18.a1_in1k"

    def load(self) -> Callable[..., Any]:
        return pkgutil.resolve_name(self.factory) if isinstance(self.factory, str) else self.factory


METHODS = {
    "mhe": Method("captum_mhe:MHE"),
    "mhe-e": Method("captum_mhe:MHEe"),
    "mhe-pro": Method("captum_mhe:MHEPro"),
    "rise": Method("captum_mhe.baselines:RISE"),
    "sobol": Method("captum_mhe.baselines:Sobol"),
    "coiba": Method("captum_coiba:CoIBA", for_transformers=True),
    "iba": Method("captum_coiba:IBA", for_transformers=True),
}


@dataclass(frozen=True)
class Variant:
    """A method with options, written `mhe` or `mhe:preset=paper,grid_size=(4,8)`."""

    label: str
    method: Method
    options: Mapping[str, Any] = field(default_factory=dict)


def parse_variant(text: str) -> Variant:
    name, _, written = text.partition(":")
    method = METHODS.get(name.lower())
    if method is None:
        raise ValueError(f"There is no method {name!r}. Choose from: {', '.join(METHODS)}.")
    options = {}
    for item in re.split(r",(?=\s*\w+\s*=)", written) if written else ():
        key, equals, value = item.partition("=")
        if not equals:
            raise ValueError(f"Write a method's options as {name}:key=value,key=value, not {text}.")
        options[key.strip()] = _literal(value.strip())
    return Variant(name.lower() + text[len(name) :], method, options)


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (SyntaxError, ValueError):
        return text
