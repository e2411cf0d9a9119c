"""A torchvision classifier by name."""

from PIL import Image
from torchvision import models

from captum_common.normalisation import IMAGENET, make_normalisation

from .parts import ModelParts, ModelRequest
from .preprocessing import Preprocessing


def from_torchvision(request: ModelRequest) -> ModelParts:
    if request.name not in models.list_models(models):
        raise ValueError(f"torchvision has no classifier {request.name!r}. See its list_models().")
    weights = models.get_model_weights(request.name).DEFAULT
    chosen = weights if request.pretrained else None
    options = request.head("num_classes")
    if (
        request.name in ("googlenet", "inception_v3") and not request.pretrained
    ):  # as pretrained ones are
        options |= {"transform_input": True, "aux_logits": request.name != "googlenet"}
        options |= {"init_weights": False}
    module = models.get_model(request.name, weights=chosen, **options)
    steps = weights.transforms()
    preprocessing = Preprocessing(
        (steps.crop_size[0], steps.crop_size[0]),
        steps.resize_size[0],
        Image.Resampling[steps.interpolation.name],
        make_normalisation(steps.mean, steps.std, IMAGENET),
    )
    return ModelParts(module, preprocessing, weights.meta["categories"])
