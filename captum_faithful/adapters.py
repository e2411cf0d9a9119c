"""Any Captum explainer, in the forms that Quantus and the `grad-cam` package expect."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import nn

from captum_common.arguments import Call
from captum_common.maps import Sign, soft_map, summed_map
from captum_common.question import Question

from .methods.table import parse_variant

__all__ = ["grad_cam_method", "quantus_explain_func", "to_grayscale_cam"]


def quantus_explain_func(
    method: str | Callable[[nn.Module], Any], **options: Any
) -> Callable[..., np.ndarray]:
    """An `explain_func` for Quantus's metrics, which returns (B, 1, H, W) arrays.

    Args:
        method: A name from the table of methods, a Captum class, or a function from a model to an
            explainer. Quantus may pass altered copies of the model, so give layers by name.
        options: For the explainer's `attribute`. Quantus's `explain_func_kwargs` add to them.

    Examples:
        >>> quantus.PointingGame()(model, x, y, None, masks, explain_func=quantus_explain_func(MHE))
    """
    if isinstance(method, str):
        variant = parse_variant(method)
        construction, own = variant.split_options()
        options = own | options
        build = lru_cache(1)(lambda model: variant.method.load()(model, **construction))
    else:
        build = lru_cache(1)(method)  # so that CoIBA calibrates once, and not for every batch

    def explain(model: nn.Module, inputs: Any, targets: Any, **more: Any) -> np.ndarray:
        more.pop("device", None)  # the model is there already
        images = torch.as_tensor(inputs).clone()
        images = images.to(next(model.parameters(), images)).requires_grad_()
        target = torch.as_tensor(targets).reshape(-1).tolist()
        attribution = build(model).attribute(images, target=target, **options | more)
        return summed_map(attribution, len(images), images.shape[2:]).cpu().numpy()

    return explain


def to_grayscale_cam(
    attributions: Any, size: Sequence[int] | None = None, *, sign: Sign = "positive"
) -> np.ndarray:
    """Maps as float32 (B, H, W) in [0, 1], for `grad-cam`'s metrics and `show_cam_on_image`.

    Args:
        attributions: Any method's maps.
        size: The images' (H, W), for maps at a lower resolution.
        sign: The part of a signed map to keep: "positive", "absolute" or "raw".
    """
    return soft_map(summed_map(attributions, None, size), sign)[:, 0].cpu().float().numpy()


def grad_cam_method(explainer: Any, **options: Any) -> Callable[..., np.ndarray]:
    """The explainer as something to call like a `grad-cam` object, as its ARCC metric does.

    Examples:
        >>> grad_cam_method(MHE(model), seed=0)(images, [ClassifierOutputTarget(281)])
    """

    def explain(input_tensor: torch.Tensor, targets: Sequence[Any] | None = None) -> np.ndarray:
        if targets is None:  # each image's prediction, which Captum's own methods do not offer
            output: Any = getattr(explainer, "output", "auto")
            with Question(explainer.forward_func, Call(input_tensor), output=output) as question:
                question.read_clean()
            target = question.targets.tolist()
        else:
            target = [int(entry.category) for entry in targets]
        attribution = explainer.attribute(input_tensor, target=target, **options)
        return to_grayscale_cam(attribution, input_tensor.shape[2:])

    return explain
