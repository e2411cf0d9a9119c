"""A torchvision classifier by name."""

from torchvision import models

from captum_common.notices import warn

from .parts import ModelParts, ModelRequest
from .preprocessing import measured


def from_torchvision(request: ModelRequest) -> ModelParts:
    name, options = request.name, request.head("num_classes")
    if name not in models.list_models(models):
        raise ValueError(f"torchvision has no classifier {name!r}. See its list_models().")
    if name in ("googlenet", "inception_v3") and not request.pretrained:
        options |= {"transform_input": True, "aux_logits": name != "googlenet"}
        options |= {"init_weights": False}
        warn(
            f"A checkpoint does not tell whether {name} had transform_input. It is switched on, as "
            "after fine-tuning torchvision's weights. If you trained from scratch, build the "
            "network yourself, and load it as python:module:function."
        )
    weights = models.get_model_weights(name).DEFAULT
    module = models.get_model(name, weights=weights if request.pretrained else None, **options)
    steps = weights.transforms()
    return ModelParts(module, measured(steps, steps.interpolation.name), weights.meta["categories"])
