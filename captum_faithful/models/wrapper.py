"""A network that takes hooks and batches, made of whatever the user has."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from captum_common.model_state import models_behind
from captum_common.outputs import score_rows
from captum_common.scores import declared_output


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
