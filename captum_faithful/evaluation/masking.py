"""ImageNet-A and -R are scored as if the model knew only their 200 classes."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from captum_common.outputs import LOWEST_LOGIT, unwrap

from ..models import LoadedModel


def only_classes(model: LoadedModel, kept: Collection[int]) -> AbstractContextManager[Any]:
    """Within the block, every other class has a confidence of zero. None is renumbered."""
    is_kept = torch.zeros(len(model.class_names), dtype=torch.bool, device=model.device)
    is_kept[list(kept)] = True

    def mask(_: nn.Module, __: Any, raw: Any) -> Tensor:
        scores = unwrap(raw)
        if not model._reader.probabilities:
            return scores + (~is_kept).to(scores) * LOWEST_LOGIT
        scores = scores * is_kept
        return scores / scores.sum(1, keepdim=True) if model._reader.exclusive else scores

    return model.module.register_forward_hook(mask)
