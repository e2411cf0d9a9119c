"""This module holds what an explainer needs to be a drop-in replacement for `IntegratedGradients`.

A "foreign" keyword is one that the explainer's `attribute` does not name, because it belongs to
another method.
"""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, ClassVar, NoReturn, TypeVar, cast

from captum.log import log_usage

from .arguments import Call
from .storage import leaves_of
from .warnings import IgnoredArgumentWarning, warn

Attribute = TypeVar("Attribute", bound=Callable[..., Any])
Constructor = TypeVar("Constructor", bound=Callable[..., None])
Value = TypeVar("Value")

# This maps a foreign keyword to our keywords that do the same job, in order of preference.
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
    "attention_mask": ("additional_forward_args",),
    "start_layer": ("first_block",),
    "relu_attributions": ("signed",),
}
# Each of these sets the effort of one of our methods, as `n_steps` does for IntegratedGradients.
_EFFORT_KEYWORDS = ("n_samples", "n_updates", "n_designs", "n_points")
_IGNORED_KEYWORDS = ("n_steps", "method")
# These foreign keywords are not refused as unknown. `seed` is among them so that the same call
# works for every method, including those that draw no random numbers.
_TOLERATED_KEYWORDS = {*_IGNORED_KEYWORDS, "return_convergence_delta", "seed"}


def option_or(option: Value | None, preset_value: Value) -> Value:
    """Return the option if the user has given it, and the preset's value otherwise."""
    return preset_value if option is None else option


def drop_in(attribute: Attribute) -> Attribute:
    """Decorate an `attribute` method with Captum's logging, and with `return_convergence_delta`.

    `NoiseTunnel` calls the undecorated method, and could not handle a (map, delta) pair from it.
    There the keyword reaches `attribute` itself, whose `_check_foreign` refuses it.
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
        maps = next(leaves_of(attribution))
        return attribution, maps.new_full((len(maps),), math.nan)

    return cast(Attribute, with_delta)


def refuses_call_options(constructor: Constructor) -> Constructor:
    """Decorate an `__init__`, so that an option of `attribute` gets an error that says so."""
    own_keywords = inspect.signature(constructor).parameters

    @functools.wraps(constructor)
    def checked(self: "DropIn", *args: Any, **kwargs: Any) -> None:
        for keyword in kwargs:
            if keyword in own_keywords:
                continue
            if keyword in inspect.signature(self.attribute).parameters:
                raise TypeError(
                    f"{type(self).__name__}(...) takes no keyword {keyword!r}. Pass it to "
                    "attribute(...) instead."
                )
        constructor(self, *args, **kwargs)

    return cast(Constructor, checked)


def ignore_multiply_by_inputs(name: str, multiply_by_inputs: bool) -> None:
    """Take IntegratedGradients' constructor keyword, which has no meaning for these maps."""
    if multiply_by_inputs:
        warn(
            IgnoredArgumentWarning(
                f"{name} ignores multiply_by_inputs: its maps are weights of regions, and are "
                "never multiplied by the inputs."
            )
        )


class DropIn:
    """This mixin makes an explainer a drop-in replacement for `IntegratedGradients`."""

    display_name: ClassVar[str]
    attribute: Callable[..., Any]

    @classmethod
    def get_name(cls) -> str:
        """Return the method's name, without the spaces that Captum puts before capitals."""
        return cls.display_name

    @property
    def multiplies_by_inputs(self) -> bool:
        """Return False, since the maps are weights of regions, not contributions of values."""
        return False

    def attribute_future(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise an error, as `IntegratedGradients` does."""
        raise NotImplementedError(f"attribute_future is not implemented for {self.get_name()}.")

    def _record_keywords(self, options: Mapping[str, Any], record: type[Call]) -> dict[str, Any]:
        """Check the options given to `explain`, and return those that are fields of `record`."""
        self._check_foreign(options)
        names = {field.name for field in fields(record)}
        return {name: value for name, value in options.items() if name in names}

    def _check_foreign(self, keywords: Mapping[str, Any]) -> None:
        """Warn of IntegratedGradients' keywords, and refuse all other unknown ones."""
        name = self.get_name()
        if keywords.get("return_convergence_delta"):
            raise ValueError(
                f"{name} has no convergence delta. Leave return_convergence_delta out here."
            )
        parameters = inspect.signature(self.attribute).parameters
        unknown = sorted(keywords.keys() - _TOLERATED_KEYWORDS - parameters.keys())
        if unknown:
            keyword = unknown[0]
            raise TypeError(f"{name} takes no keyword {keyword!r} here.{self._hint_for(keyword)}")

        ignored = [keyword for keyword in _IGNORED_KEYWORDS if keyword in keywords]
        if ignored:
            message = f"{name} ignores IntegratedGradients' {' and '.join(ignored)}"
            efforts = [keyword for keyword in _EFFORT_KEYWORDS if keyword in parameters]
            if efforts:
                message += f"; {efforts[0]} sets its effort"
            warn(IgnoredArgumentWarning(f"{message}."))

    def _hint_for(self, keyword: str) -> str:
        """Return a sentence on what to use in the place of an unknown keyword, or nothing."""
        if keyword == "feature_mask":
            return " MHE, MHEe and MHEPro take groups."
        of_constructor = inspect.signature(type(self)).parameters
        if keyword in of_constructor:
            return f" Pass it to {type(self).__name__}(...) instead."
        of_attribute = inspect.signature(self.attribute).parameters
        for equivalent in _EQUIVALENTS.get(keyword, ()):
            if equivalent in of_attribute or equivalent in of_constructor:
                return f" Its equivalent is {equivalent}."
        return ""
