"""A network of the user's own. One that a library built is described by that library."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..tasks.zero_shot import ZeroShotClassifier
from ..user_code import find_function
from .from_open_clip import from_open_clip
from .parts import ModelParts, ModelRequest
from .wrapper import Wrapper


def from_python(request: ModelRequest) -> ModelParts:
    """`module:function`, which takes no arguments and returns the network."""
    module: Any = find_function(request.name)() if request.network is None else request.network
    if not callable(module):
        raise ValueError(f"{request.name} must be a function that returns a torch.nn.Module.")
    takes_hooks = isinstance(module, nn.Module) and not isinstance(module, torch.jit.ScriptModule)
    parts = _described(replace(request, network=module if takes_hooks else Wrapper(module)))
    names = getattr(module, "class_names", None)  # a dict or a set would give no order
    return parts._replace(class_names=names) if isinstance(names, list | tuple) else parts


def _described(request: ModelRequest) -> ModelParts:
    module = request.network
    if isinstance(module, ZeroShotClassifier):
        clip = _described(replace(request, network=module.clip))
        return clip._replace(module=module, class_names=module.class_names, tokenizer=None)
    if hasattr(module, "pretrained_cfg"):
        from .from_timm import from_timm  # timm takes seconds to import

        return from_timm(request)
    if hasattr(module, "from_pretrained") and hasattr(module, "name_or_path"):
        from .from_transformers import from_transformers  # its tasks import torchvision

        return from_transformers(request)
    if hasattr(module, "encode_text") and hasattr(module, "visual"):
        return from_open_clip(request)
    return ModelParts(module, None)
