"""What every explainer owes Captum beyond `attribute`.

A preset is a frozen record of numbers. A keyword that is given overrides the preset's value.
"""

import dataclasses
import difflib
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from typing import Any, ClassVar, NoReturn, TypeVar, cast

from captum.log import log_usage

from .arguments import Call, single
from .checks import check_choice
from .warnings import IgnoredArgumentWarning, warn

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


Attribute = TypeVar("Attribute", bound=Callable[..., Any])

# Keywords of other methods, and ours that do the same job, in order of preference.
_EQUIVALENTS = {
    "n_samples": ("n_noise_samples", "n_designs"),
    "n_masks": ("n_samples",),
    "n_updates": ("n_samples",),
    "n_noise_samples": ("n_samples",),
    "steps": ("n_updates", "n_samples", "n_points"),
    "sliding_window_shapes": ("grid_size", "layer"),
    "strides": ("grid_size", "layer"),
    "grid_size": ("layer",),
    "batch_size": ("internal_batch_size",),
    "perturbations_per_eval": ("internal_batch_size",),
    "attribute_to_layer_input": ("layer",),
    "random_state": ("seed",),
    "generator": ("seed",),
    "start_layer": ("first_block",),
    "relu_attributions": ("signed",),
}
_EFFORTS = ("n_samples", "n_updates", "n_designs", "n_points")


def drop_in(attribute: Attribute) -> Attribute:
    """The decorator of every `attribute`: Captum's `log_usage`, and `return_convergence_delta`.

    `NoiseTunnel` calls what this wraps. It would not unpack a delta, so there it is refused.
    """
    logged = log_usage()(attribute)

    @functools.wraps(logged)
    def with_delta(self: "DropIn", *args: Any, **kwargs: Any) -> Any:
        if not kwargs.pop("return_convergence_delta", False):
            return logged(self, *args, **kwargs)
        warn(
            IgnoredArgumentWarning(
                f"{self.get_name()} has no convergence delta, so it is NaN. For how well a map "
                "keeps the confidence, see captum_metrics.dis."
            )
        )
        attribution = logged(self, *args, **kwargs)
        maps = single(attribution, "attribution")
        return attribution, maps.new_full((len(maps),), math.nan)

    return cast(Attribute, with_delta)


def ignore_multiply_by_inputs(name: str, wanted: bool) -> None:
    """Take IntegratedGradients' constructor keyword, which has no meaning for these maps."""
    if wanted:
        warn(
            IgnoredArgumentWarning(
                f"{name} ignores multiply_by_inputs: its maps are weights of regions, and are "
                "never multiplied by the inputs."
            )
        )


class DropIn:
    """Mixin that lets an explainer stand where `IntegratedGradients` stood."""

    display_name: ClassVar[str]
    attribute: Callable[..., Any]

    @classmethod
    def get_name(cls) -> str:
        """The method's name, without the spaces that Captum puts before capitals."""
        return cls.display_name

    @property
    def multiplies_by_inputs(self) -> bool:
        """False: the maps are weights of regions, not contributions of values."""
        return False

    def attribute_future(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Not supported, as in `IntegratedGradients`."""
        raise NotImplementedError(f"attribute_future is not implemented for {self.get_name()}.")

    def _own_keywords(self, options: Mapping[str, Any], record: type[Call]) -> dict[str, Any]:
        """Check the options that `explain` was given, and return those that the record holds."""
        self._check_foreign(options)
        names = {field.name for field in fields(record)}
        return {name: value for name, value in options.items() if name in names}

    def _check_foreign(self, keywords: Mapping[str, Any]) -> None:
        """Warn of IntegratedGradients' keywords, and refuse all other unknown ones."""
        name = self.get_name()
        taken = inspect.signature(self.attribute).parameters
        own = [*taken, *inspect.signature(type(self)).parameters]
        if keywords.get("return_convergence_delta"):
            raise ValueError(
                f"{name} has no convergence delta. Leave return_convergence_delta out here."
            )
        # A seed is harmless to a method that draws nothing, and lets one call serve all methods.
        tolerated = {"n_steps", "method", "return_convergence_delta", "seed"}
        for key in sorted(keywords.keys() - tolerated - taken.keys()):
            ours = [other for other in _EQUIVALENTS.get(key, ()) if other in own]
            ours += difflib.get_close_matches(key, own, n=1, cutoff=0.75)
            hint = f" Its equivalent is {ours[0]}." if ours else ""
            if key in inspect.signature(type(self)).parameters:
                hint = f" Pass it to {type(self).__name__}(...) instead."
            if key == "feature_mask":
                hint = " MHE, MHEe and MHEPro take groups."
            raise TypeError(f"{name} takes no keyword {key!r} here.{hint}")
        if ignored := [key for key in ("n_steps", "method") if key in keywords]:
            effort = next((f"; {key} sets its effort" for key in _EFFORTS if key in own), "")
            warn(
                IgnoredArgumentWarning(
                    f"{name} ignores IntegratedGradients' {' and '.join(ignored)}{effort}."
                )
            )
