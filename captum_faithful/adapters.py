"""These adapters let Quantus and the `grad-cam` package use any Captum explainer and its maps."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from captum_common.arguments import Call
from captum_common.maps import Sign, soft_map, summed_map
from captum_common.question import Question

from .methods.table import parse_variant

__all__ = ["grad_cam_method", "quantus_explain_func", "to_grayscale_cam"]


def quantus_explain_func(
    method: str | Callable[[nn.Module], Any], **options: Any
) -> Callable[..., np.ndarray]:
    """Return an `explain_func` for Quantus's metrics, which gives arrays of shape (B, 1, H, W).

    Args:
        method: A method's name, such as "mhe", a Captum class, or a function from a model to an
            explainer. Quantus may pass altered copies of the model, so specify any layer by its
            name: a module would belong to the original model.
        options: Keywords for the explainer's `attribute`. Quantus's `explain_func_kwargs` are
            added to them.

    Examples:
        >>> quantus.PointingGame()(model, x, y, None, masks, explain_func=quantus_explain_func(MHE))
    """
    if isinstance(method, str):
        variant = parse_variant(method)
        constructor_options, attribute_options = variant.split_options()
        options = attribute_options | options

    # The latest model's explainer is kept, so that CoIBA calibrates once and not for every batch.
    @lru_cache(maxsize=1)
    def explainer_for(model: nn.Module) -> Any:
        if isinstance(method, str):
            explainer_class = variant.method.load()
            return explainer_class(model, **constructor_options)
        return method(model)

    def explain(model: nn.Module, inputs: Any, targets: Any, **quantus_options: Any) -> np.ndarray:
        # Quantus names a device, but the model's weights already show where the images must go.
        quantus_options.pop("device", None)
        all_options = options | quantus_options
        images = _as_model_input(inputs, model)
        target = torch.as_tensor(targets).reshape(-1).tolist()
        attribution = explainer_for(model).attribute(images, target=target, **all_options)
        return summed_map(attribution, len(images), images.shape[2:]).cpu().numpy()

    return explain


def to_grayscale_cam(
    attributions: Any, size: Sequence[int] | None = None, *, sign: Sign = "positive"
) -> np.ndarray:
    """Return maps as `grad-cam`'s metrics and `show_cam_on_image` take them.

    Args:
        attributions: Any method's maps.
        size: The images' (H, W), to which maps of a lower resolution are enlarged.
        sign: What happens to negative values before each map is scaled. "positive" sets them to
            zero, "absolute" takes their absolute value, and "raw" keeps them.

    Returns:
        A float32 array of shape (B, H, W), with values in [0, 1].
    """
    maps = soft_map(summed_map(attributions, size=size), sign)
    return maps[:, 0].cpu().float().numpy()


def grad_cam_method(explainer: Any, **options: Any) -> Callable[..., np.ndarray]:
    """Return a function that is called like a `grad-cam` object, as its ARCC metric requires.

    Args:
        explainer: Any Captum explainer.
        options: Keywords for the explainer's `attribute`.

    Examples:
        >>> grad_cam_method(MHE(model), seed=0)(images, [ClassifierOutputTarget(281)])
    """

    def explain(input_tensor: Tensor, targets: Sequence[Any] | None = None) -> np.ndarray:
        if targets is None:
            classes = _predicted_classes(explainer, input_tensor)
        else:
            classes = [int(target.category) for target in targets]
        attribution = explainer.attribute(input_tensor, target=classes, **options)
        return to_grayscale_cam(attribution, input_tensor.shape[2:])

    return explain


def _as_model_input(inputs: np.ndarray | Tensor, model: nn.Module) -> Tensor:
    """Return a copy of the inputs with the device and the type of the model's weights."""
    images = torch.as_tensor(inputs).clone()
    first_weight = next(model.parameters(), None)
    if first_weight is not None:
        images = images.to(first_weight)
    # Captum's gradient methods warn about inputs that do not require a gradient.
    return images.requires_grad_()


def _predicted_classes(explainer: Any, images: Tensor) -> list[int]:
    """Return each image's predicted class, which Captum's own methods cannot find themselves."""
    output: Any = getattr(explainer, "output", "auto")
    with Question(explainer.forward_func, Call(images), output=output) as question:
        question.read_clean()
    return question.targets.tolist()
