"""A network of the user's own. One that a library built is described by that library.

A network that takes hooks and batches, made of whatever the user has.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from captum_common.model_state import models_behind
from captum_common.score.classes import declared_output
from captum_common.score.outputs import score_rows

from ..names import find_function
from ..tasks.encoders import ZeroShotClassifier
from .from_open_clip import from_open_clip
from .loaded import ModelParts, ModelRequest


class Wrapper(nn.Module):
    """Stands for a function or a TorchScript module, and may run each image alone."""

    def __init__(
        self,
        model: Callable[[Tensor], Any],
        one_at_a_time: bool = False,
        pick: Callable[[Any], Any] | None = None,
    ) -> None:
        """`pick` takes each image's scores from its output, before they are joined."""
        super().__init__()
        self.model = model
        self.one_at_a_time = one_at_a_time
        self.pick = pick
        self.is_black_box = getattr(model, "is_black_box", False)
        if (output := declared_output(model)) != "auto":
            self.output_kind = output
        if not isinstance(model, nn.Module):  # so that its weights are moved, and recognised
            self.networks = nn.ModuleList(models_behind(model))
        self.training = False

    def forward(self, images: Tensor) -> Any:
        if not self.one_at_a_time:
            return self.model(images)
        outputs = (self.model(image) for image in images.split(1))
        return torch.cat([score_rows(self.pick(raw) if self.pick else raw, 1) for raw in outputs])


def owner_of_weights(module: nn.Module) -> nn.Module:
    """Return the network whose keys a checkpoint has."""
    networks = models_behind(module.model) if isinstance(module, Wrapper) else []
    return networks[0] if len(networks) == 1 else module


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
