"""A network of the user's own. One that a library built is described by that library."""

from dataclasses import replace
from typing import Any

from torch import nn

from captum_common.normalisation import configured_normalisation

from ..user_code import find_function
from .from_open_clip import from_open_clip
from .parts import ModelParts, ModelRequest
from .preprocessing import plain


def from_python(request: ModelRequest) -> ModelParts:
    """`module:function`, which takes no arguments and returns the network."""
    module: Any = find_function(request.name)() if request.network is None else request.network
    if not isinstance(module, nn.Module):
        raise ValueError(f"{request.name} must be a function that returns a torch.nn.Module.")
    parts = _described(replace(request, network=module))
    return parts._replace(class_names=getattr(module, "class_names", parts.class_names))


def _described(request: ModelRequest) -> ModelParts:
    module = request.network
    if hasattr(module, "pretrained_cfg"):
        from .from_timm import from_timm  # timm takes seconds to import

        return from_timm(request)
    if hasattr(module, "from_pretrained") and hasattr(module, "name_or_path"):
        from .from_transformers import from_transformers  # its tasks import torchvision

        return from_transformers(request)
    if hasattr(module, "encode_text") and hasattr(module, "visual"):
        return from_open_clip(request)
    first = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    n_channels = 1 if first is not None and first.in_channels == 1 else 3
    normalisation = configured_normalisation([module])
    return ModelParts(module, plain(normalisation=normalisation, n_channels=n_channels))
