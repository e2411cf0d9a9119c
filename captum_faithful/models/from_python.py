"""A network of the user's own."""

from torch import nn

from captum_common.normalisation import configured_normalisation

from ..user_code import find_function
from .parts import ModelParts, ModelRequest
from .preprocessing import Preprocessing


def from_python(request: ModelRequest) -> ModelParts:
    """`module:function`, which takes no arguments and returns the network."""
    module = find_function(request.name)()
    if not isinstance(module, nn.Module):
        raise ValueError(f"{request.name} must be a function that returns a torch.nn.Module.")
    return from_network(module)


def from_network(module: nn.Module) -> ModelParts:
    first = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    preprocessing = Preprocessing(
        normalisation=configured_normalisation([module]),
        n_channels=1 if first is not None and first.in_channels == 1 else 3,
    )
    if hasattr(module, "pretrained_cfg"):
        from .from_timm import timm_preprocessing  # timm takes seconds to import

        preprocessing = timm_preprocessing(module)
    return ModelParts(module, preprocessing, getattr(module, "class_names", None))
