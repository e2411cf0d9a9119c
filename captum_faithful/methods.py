"""The table of methods by name. Reading it imports none of them."""

import difflib
import inspect
import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .options import labelled, parse_options
from .user_code import find_function


@dataclass(frozen=True)
class Method:
    factory: str | Callable[..., Any]  # from a model to an explainer, or "module:name" of that
    for_transformers: bool = False

    @property
    def default_model(self) -> str:
        return "vit-base" if self.for_transformers else "resnet18.a1_in1k"

    def load(self) -> Callable[..., Any]:
        if not isinstance(self.factory, str):
            return self.factory
        if self.factory.startswith("python:"):
            return find_function(self.factory.removeprefix("python:"))
        return pkgutil.resolve_name(self.factory)


METHODS = {
    "mhe": Method("captum_mhe:MHE"),
    "mhe-e": Method("captum_mhe:MHEe"),
    "mhe-pro": Method("captum_mhe:MHEPro"),
    "rise": Method("captum_mhe.baselines:RISE"),
    "sobol": Method("captum_mhe.baselines:Sobol"),
    "coiba": Method("captum_coiba:CoIBA", for_transformers=True),
    "iba": Method("captum_coiba:IBA", for_transformers=True),
    "rollout": Method("captum_coiba.baselines:AttentionRollout", for_transformers=True),
    "generic": Method("captum_coiba.baselines:GenericAttention", for_transformers=True),
    "chefer-lrp": Method("captum_coiba.baselines:CheferLRP", for_transformers=True),
    "beyond": Method("captum_coiba.baselines:BeyondIntuition", for_transformers=True),
    "iia": Method("captum_coiba.baselines:IIA", for_transformers=True),
    "vit-cx": Method("captum_coiba.baselines:ViTCX", for_transformers=True),
    "legrad": Method("captum_coiba.baselines:LeGrad", for_transformers=True),
    "gradcam": Method("captum_faithful.cam:GradCAM"),
    "gradcam++": Method("captum_faithful.cam:GradCAMPlusPlus"),
    "scorecam": Method("captum_faithful.cam:ScoreCAM"),
    "hirescam": Method("captum_faithful.cam:HiResCAM"),
    "eigencam": Method("captum_faithful.cam:EigenCAM"),
    "eigengradcam": Method("captum_faithful.cam:EigenGradCAM"),
    "xgradcam": Method("captum_faithful.cam:XGradCAM"),
    "kpca-cam": Method("captum_faithful.cam:KPCACAM"),
    "finercam": Method("captum_faithful.cam:FinerCAM"),
    "integrated-gradients": Method("captum.attr:IntegratedGradients"),
    "saliency": Method("captum.attr:Saliency"),
    "occlusion": Method("captum_faithful.reference_methods:Occlusion"),
    "random": Method("captum_faithful.reference_methods:RandomMap"),
}
_BUILT_IN = frozenset(METHODS)


def method_names() -> list[str]:
    """The names that `--method` and `evaluate` take, with those that were registered."""
    return list(METHODS)


def register_method(name: str, factory: Callable[..., Any]) -> None:
    """Add a method to the table, for this process. On the command line, use python:module:factory.

    Args:
        name: Lower-case letters, digits, and any of `_.+-`.
        factory: A Captum class, or a function from the network to an explainer: anything with
            `attribute(inputs, target=...)`. Options go to it if it names them, and otherwise to
            `attribute`. It gets the model's `output`, `mean` and `std` if it names them, and
            `attribute` likewise `seed`, `internal_batch_size`, `show_progress`, and in an
            evaluation `resolution="layer"`. During `attribute`, the network returns a plain tensor
            of scores, whatever it returns otherwise.

    Examples:
        >>> register_method("deep-lift", captum.attr.DeepLift)
    """
    if not re.fullmatch(r"[a-z0-9][a-z0-9_.+-]*", name) or name in {*_BUILT_IN, "python"}:
        raise ValueError(f"{name!r} is built in, or no name. Choose another, such as 'my-method'.")
    if not callable(factory):
        raise TypeError(f"factory must be a class or a function of the model, not {factory!r}.")
    METHODS[name] = Method(factory)


@dataclass(frozen=True)
class Variant:
    """A method with options, written `mhe` or `mhe:preset=paper,grid_size=(4,8)`."""

    name: str
    method: Method
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return labelled(self.name, self.options)

    def split_options(self, **offers: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Those of the constructor, with the offers that it takes, and those of `attribute`."""
        accepted = inspect.signature(self.method.load()).parameters
        construction = {k: v for k, v in {**offers, **self.options}.items() if k in accepted}
        return construction, {k: v for k, v in self.options.items() if k not in accepted}


def parse_variant(text: str) -> Variant:
    if own := re.fullmatch("(python:[^:]*(?::[^:]*)?):?(.*)", text):
        return Variant(own[1], Method(own[1]), parse_options(own[1], own[2]))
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
