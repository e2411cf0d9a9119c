"""The table of methods by name. Reading it imports none of them.

A method with options, as it is written: `mhe` or `mhe:preset=paper,grid_size=(4,8)`.
"""

import difflib
import inspect
import pkgutil
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ..names import find_function, labelled, parse_options

# Keywords of `attribute` that a runner fills in, if the method takes them.
RUN_KEYWORDS = ("seed", "internal_batch_size", "show_progress", "resolution")
_SAMPLING = RUN_KEYWORDS[:3]
_LAYERS = ("output", "model", "grid_size", "n_prefix_tokens", "axes", "dtype")
_BOTTLENECK = (*_LAYERS, "layer", "device_ids", "site", "first_block", "last_block", "mean", "std")


@dataclass(frozen=True)
class Method:
    """A row of the table: how to build an explainer, and what it needs and gives."""

    factory: str | Callable[..., Any]  # from a model to an explainer, or "module:name" of that
    constructor: tuple[str, ...] | None = None  # the factory's keywords; None for a user's method
    takes: tuple[str, ...] = ()  # which of RUN_KEYWORDS
    # "layers": it traces the model first. "attention": it is made for transformers.
    # "statistics": it is calibrated. "gradients": it differentiates by its input, as Captum does.
    needs: tuple[str, ...] = ()
    ours: bool = True  # else it needs the global generators seeded, and a plain tensor of scores
    batches: bool = True  # it takes several images, and each map is what it would be alone
    record: bool = False  # it has `explain`
    shares_channels: bool = False  # the map is the sum of the channels, and not repeated in each
    upsampling: str = "bilinear"  # from its own resolution

    @property
    def default_model(self) -> str:
        return "vit-base" if "attention" in self.needs else "resnet18.a1_in1k"

    def load(self) -> Callable[..., Any]:
        if not isinstance(self.factory, str):
            return self.factory
        if self.factory.startswith("python:"):
            return find_function(self.factory.removeprefix("python:"))
        return pkgutil.resolve_name(self.factory)

    def constructor_keywords(self) -> Collection[str]:
        """A user's factory declares them in its signature."""
        known = self.constructor
        return inspect.signature(self.load()).parameters if known is None else known


_black_box = partial(Method, constructor=("output", "dtype"), takes=_SAMPLING)
_bottleneck = partial(
    Method,
    constructor=_BOTTLENECK,
    takes=RUN_KEYWORDS,
    needs=("layers", "attention", "statistics"),
    record=True,
    shares_channels=True,
)
_attention = partial(
    Method, constructor=_LAYERS, takes=RUN_KEYWORDS[1:], needs=("layers", "attention")
)
_cam = partial(Method, constructor=(*_LAYERS, "layer"), takes=RUN_KEYWORDS[1:], needs=("layers",))
_captum = partial(Method, constructor=(), ours=False)
_gradient = partial(_captum, needs=("gradients",), shares_channels=True)

METHODS = {
    "mhe": _black_box("captum_mhe:MHE", record=True),
    "mhe-e": _black_box("captum_mhe:MHEe", record=True),
    "mhe-pro": _black_box("captum_mhe:MHEPro", record=True),
    "rise": _black_box("captum_mhe.baselines:RISE"),
    "sobol": _black_box("captum_mhe.baselines:Sobol", takes=RUN_KEYWORDS, upsampling="bicubic"),
    "coiba": _bottleneck("captum_coiba:CoIBA"),
    "iba": _bottleneck("captum_coiba:IBA"),
    "rollout": _attention("captum_coiba.baselines:AttentionRollout"),
    "generic": _attention("captum_coiba.baselines:GenericAttention"),
    "chefer-lrp": _attention("captum_coiba.baselines:CheferLRP"),
    "beyond": _attention("captum_coiba.baselines:BeyondIntuition"),
    "iia": _attention("captum_coiba.baselines:IIA"),
    "vit-cx": _attention("captum_coiba.baselines:ViTCX", takes=_SAMPLING),
    "legrad": _attention("captum_coiba.baselines:LeGrad"),
    "gradcam": _cam("captum_faithful.cam:GradCAM"),
    "gradcam++": _cam("captum_faithful.cam:GradCAMPlusPlus"),
    "scorecam": _cam("captum_faithful.cam:ScoreCAM"),
    "hirescam": _cam("captum_faithful.cam:HiResCAM"),
    "eigencam": _cam("captum_faithful.cam:EigenCAM"),
    "eigengradcam": _cam("captum_faithful.cam:EigenGradCAM"),
    "xgradcam": _cam("captum_faithful.cam:XGradCAM"),
    "kpca-cam": _cam("captum_faithful.cam:KPCACAM"),
    "finercam": _cam("captum_faithful.cam:FinerCAM"),
    "integrated-gradients": _gradient(
        "captum.attr:IntegratedGradients",
        constructor=("multiply_by_inputs",),
        takes=("internal_batch_size",),
    ),
    "saliency": _gradient("captum.attr:Saliency"),
    "occlusion": _captum("captum_faithful.methods.reference:Occlusion"),
    "random": _captum("captum_faithful.methods.reference:RandomMap", takes=("seed", "resolution")),
}
# Only these names are refused to `register_method`. A program may have taken a later one already.
RESERVED = {*METHODS, "python"}
METHODS["fullgrad+"] = _attention("captum_coiba.baselines:FullGradPlus")
CONTROLS = ("random", "centre", "edges", "everything")  # maps that never ask the model
METHODS |= {
    name: _captum(f"captum_faithful.methods.reference:{name.title()}") for name in CONTROLS[1:]
}
BUILT_IN = dict(METHODS)
INSPECTING = "mhe-e:n_samples=256"  # the default of an inspection


def method_names() -> list[str]:
    """The names that `--method` and `evaluate` take, with those that were registered."""
    return list(METHODS)


def register_method(name: str, factory: Callable[..., Any], *, takes_batches: bool = False) -> None:
    """Add a method to the table, for this process. On the command line, use python:module:factory.

    Args:
        name: Lower-case letters, digits, and any of `_.+-`.
        factory: A Captum class, or a function from the network to an explainer: anything with
            `attribute(inputs, target=...)`. Options go to it if it names them, and otherwise to
            `attribute`. It gets the model's `output`, `mean` and `std` if it names them, and
            `attribute` likewise `seed`, `internal_batch_size`, `show_progress`, and in an
            evaluation `resolution="layer"`. During `attribute`, the network returns a plain tensor
            of scores, whatever it returns otherwise.
        takes_batches: In an evaluation, give it several images and a list of targets, which is
            faster. Each map must be what it would be alone. The explainer may say the same, in an
            attribute of this name. Otherwise it gets one image at a time.

    Examples:
        >>> register_method("deep-lift", captum.attr.DeepLift, takes_batches=True)
    """
    if name in RESERVED:
        raise ValueError(f"{name!r} is built in. Choose another name, such as 'my-method'.")
    METHODS[name] = users_method(name, factory, takes_batches)


def users_method(name: str, factory: Any, takes_batches: bool = False) -> Method:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_.+-]*", name):
        raise ValueError(f"{name!r} is no name for a method. Choose another, such as 'my-method'.")
    if not callable(factory):
        raise TypeError(f"factory must be a class or a function of the model, not {factory!r}.")
    return Method(factory, batches=takes_batches)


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
