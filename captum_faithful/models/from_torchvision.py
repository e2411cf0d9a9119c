"""A torchvision classifier by name."""

from torchvision import models

from .loaded import ModelParts, ModelRequest
from .preprocessing import measured


def from_torchvision(request: ModelRequest) -> ModelParts:
    name, options = request.name, request.head("num_classes")
    if name not in models.list_models(models):
        raise ValueError(f"torchvision has no classifier {name!r}. See its list_models().")
    if name in ("googlenet", "inception_v3") and not request.pretrained:
        raise ValueError(
            f"A checkpoint does not tell whether {name} had transform_input. Build the network as "
            "you trained it, in a function, and name that as python:MODULE:FUNCTION."
        )
    weights = models.get_model_weights(name).DEFAULT
    module = models.get_model(name, weights=weights if request.pretrained else None, **options)
    steps = weights.transforms()
    return ModelParts(module, measured(steps, steps.interpolation.name), weights.meta["categories"])
