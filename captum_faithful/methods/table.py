"""This module holds the table of attribution methods, and looks them up by name.

The table names each class as text, so that `--help` can list the methods without importing torch.
A method together with its options, such as `mhe:preset=paper,grid_size=(4,8)`, is a variant.
"""

import difflib
import inspect
import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from ..names import find_function, make_label, parse_options

CONTROLS = ("random", "centre", "edges", "everything")  # These methods never call the model.
DEFAULT_INSPECTION_METHOD = "mhe-e"  # An inspection uses this variant by default.

# Our explainers' constructors have these parameters, but a variant may not set them. The runner
# passes the model itself, the images are always (B, C, H, W), and `multiply_by_inputs` is ignored.
_NOT_OPTIONS = {"forward_func", "input_axes", "multiply_by_inputs"}
# This matches `python:module:factory`, and any options after one more colon.
_PYTHON_VARIANT = re.compile("(?P<name>python:[^:]*(?::[^:]*)?):?(?P<options>.*)")

Need = Literal["layers", "attention", "statistics", "gradients"]


@dataclass(frozen=True)
class Method:
    """A method is a row of the table. It says how to build an explainer, and how to treat it.

    Attributes:
        factory: A class or a function that takes a model and returns an explainer. It may also be
            given as the string "module:name".
        needs: What the method needs beyond the model's output. With "layers" it traces the model
            first, with "attention" it is made for transformers, with "statistics" it can be
            calibrated, and with "gradients" its input must require gradients.
        is_built_in: Whether the row comes with this package, and not from a user.
        is_drop_in: Whether the explainer derives from `DropIn`, as this package's own do. Such an
            explainer accepts any kind of model output, and seeds itself. For any other, the runner
            turns the output into a plain tensor, and seeds the global generators.
        takes_batches: Whether it explains several images at once, each as it would alone.
        has_explain: Whether it has `explain`, which returns the map together with further results.
        sums_channels: Whether the map is the sum of the attribution's channels. Otherwise each
            channel holds a copy of the map.
        upsampling: How a map at the method's own resolution is enlarged to the image's.
    """

    factory: str | Callable[..., Any]
    needs: tuple[Need, ...] = ()
    is_built_in: bool = False
    is_drop_in: bool = False
    takes_batches: bool = False
    has_explain: bool = False
    sums_channels: bool = False
    upsampling: str = "bilinear"

    @property
    def default_model(self) -> str:
        """The command `explain` loads this model if the user names none."""
        return "vit-base" if "attention" in self.needs else "resnet18.a1_in1k"

    def load(self) -> Callable[..., Any]:
        """Return the factory, and import it first if the row holds only its name."""
        if not isinstance(self.factory, str):
            return self.factory
        if self.factory.startswith("python:"):
            return find_function(self.factory.removeprefix("python:"))
        return pkgutil.resolve_name(self.factory)

    def factory_keywords(self) -> set[str]:
        """Return the names of the options that go to the factory."""
        keywords = set(inspect.signature(self.load()).parameters)
        return keywords - _NOT_OPTIONS if self.is_drop_in else keywords


@dataclass(frozen=True)
class Variant:
    """A variant is a method together with the options that the user gave it."""

    name: str
    method: Method
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def label(self) -> str:
        """Results and figures call the variant by this text."""
        return make_label(self.name, self.options)

    def split_options(self, **defaults: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the options for the factory, and those for `attribute`.

        The factory also gets each of the `defaults` that it has a parameter for.
        """
        keywords = self.method.factory_keywords()
        with_defaults = {**defaults, **self.options}
        for_factory = {key: value for key, value in with_defaults.items() if key in keywords}
        for_attribute = {key: value for key, value in self.options.items() if key not in keywords}
        return for_factory, for_attribute


# Each of these makes the rows of one family of methods.
_plain = partial(Method, is_built_in=True, takes_batches=True)
_gradient = partial(_plain, needs=("gradients",), sums_channels=True)
_drop_in = partial(_plain, is_drop_in=True)
_cam = partial(_drop_in, needs=("layers",))
_attention = partial(_drop_in, needs=("layers", "attention"))
_bottleneck = partial(
    _drop_in, needs=("layers", "attention", "statistics"), has_explain=True, sums_channels=True
)

BUILT_IN = {
    "mhe": _drop_in("captum_mhe:MHE", has_explain=True),
    "mhe-e": _drop_in("captum_mhe:MHEe", has_explain=True),
    "mhe-pro": _drop_in("captum_mhe:MHEPro", has_explain=True),
    "rise": _drop_in("captum_mhe.baselines:RISE"),
    "sobol": _drop_in("captum_mhe.baselines:Sobol", upsampling="bicubic"),
    "coiba": _bottleneck("captum_coiba:CoIBA"),
    "iba": _bottleneck("captum_coiba:IBA"),
    "rollout": _attention("captum_coiba.baselines:AttentionRollout"),
    "generic": _attention("captum_coiba.baselines:GenericAttention"),
    "chefer-lrp": _attention("captum_coiba.baselines:CheferLRP"),
    "beyond": _attention("captum_coiba.baselines:BeyondIntuition"),
    "iia": _attention("captum_coiba.baselines:IIA"),
    "vit-cx": _attention("captum_coiba.baselines:ViTCX"),
    "legrad": _attention("captum_coiba.baselines:LeGrad"),
    "fullgrad+": _attention("captum_coiba.baselines:FullGradPlus"),
    "gradcam": _cam("captum_faithful.cam:GradCAM"),
    "gradcam++": _cam("captum_faithful.cam:GradCAMPlusPlus"),
    "scorecam": _cam("captum_faithful.cam:ScoreCAM"),
    "hirescam": _cam("captum_faithful.cam:HiResCAM"),
    "eigencam": _cam("captum_faithful.cam:EigenCAM"),
    "eigengradcam": _cam("captum_faithful.cam:EigenGradCAM"),
    "xgradcam": _cam("captum_faithful.cam:XGradCAM"),
    "kpca-cam": _cam("captum_faithful.cam:KPCACAM"),
    "finercam": _cam("captum_faithful.cam:FinerCAM"),
    "integrated-gradients": _gradient("captum.attr:IntegratedGradients"),
    "saliency": _gradient("captum.attr:Saliency"),
    "occlusion": _plain("captum_faithful.methods.reference:Occlusion"),
    "random": _plain("captum_faithful.methods.reference:RandomMap"),
    "centre": _plain("captum_faithful.methods.reference:Centre"),
    "edges": _plain("captum_faithful.methods.reference:Edges"),
    "everything": _plain("captum_faithful.methods.reference:Everything"),
}
METHODS = dict(BUILT_IN)  # `register_method` adds to this copy.


def method_names() -> list[str]:
    """Return the names that `--method` and `evaluate` take, including any registered ones."""
    return list(METHODS)


def register_method(name: str, factory: Callable[..., Any], *, takes_batches: bool = False) -> None:
    """Add a method to the table, for this process. On the command line, use python:module:factory.

    Args:
        name: Lower-case letters, digits, and any of `_.+-`. It must not be a built-in name.
        factory: A Captum class, or a function from the network to an explainer, which is anything
            with `attribute(inputs, target=...)`. An option, such as `k` in "my-method:k=3", goes
            to the factory if the factory has a parameter of that name, and otherwise to
            `attribute`. The factory also gets the loaded model's `output`, `mean` and `std`, if it
            has such parameters. Likewise, if it has such parameters, `attribute` gets `seed`,
            `internal_batch_size`, `show_progress` and, in an evaluation, `resolution="layer"`.
            While `attribute` runs, the network returns a plain tensor, (B, classes), even if it
            normally returns another kind of object.
        takes_batches: Whether an evaluation may give the explainer several images and a list of
            targets, which is faster than one image at a time. An image's map must not depend on
            the other images. Setting `takes_batches = True` on the explainer has the same effect.

    Examples:
        >>> register_method("deep-lift", captum.attr.DeepLift, takes_batches=True)
    """
    if name in BUILT_IN or name == "python":
        raise ValueError(f"{name!r} is built in. Choose another name, such as 'my-method'.")
    METHODS[name] = make_user_method(name, factory, takes_batches)


def make_user_method(name: str, factory: Callable[..., Any], takes_batches: bool = False) -> Method:
    """Check a user's name and factory, and return a row for them."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9_.+-]*", name):
        raise ValueError(f"{name!r} is no name for a method. Choose another, such as 'my-method'.")
    if not callable(factory):
        raise TypeError(f"factory must be a class or a function of the model, not {factory!r}.")
    return Method(factory, takes_batches=takes_batches)


def parse_variant(text: str) -> Variant:
    """Return the variant that is written as `name:options` or `python:module:factory:options`."""
    if match := _PYTHON_VARIANT.fullmatch(text):
        options = parse_options(match["name"], match["options"])
        return Variant(match["name"], Method(factory=match["name"]), options)
    spelling, _, options_text = text.partition(":")
    name = find_name(spelling)
    if name is None:
        raise ValueError(f"There is no method {spelling!r}. {_advice_for_unknown(spelling)}")
    return Variant(name, METHODS[name], parse_options(name, options_text))


def find_name(spelling: str) -> str | None:
    """Return the table's name for a spelling that may differ in case and hyphens, like Grad-CAM."""
    if spelling in METHODS:
        return spelling
    for name in METHODS:
        if _simplified(name) == _simplified(spelling):
            return name
    return None


def _simplified(name: str) -> str:
    return re.sub("[-_]", "", name.lower())


def _advice_for_unknown(spelling: str) -> str:
    if "," in spelling:
        return "Separate methods by spaces."
    if closest := difflib.get_close_matches(spelling.lower(), METHODS, n=1):
        return f"The closest is {closest[0]}."
    return f"Choose from: {', '.join(METHODS)}."
