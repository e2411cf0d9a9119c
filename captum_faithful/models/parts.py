"""What a source of models is asked for, and what it gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .preprocessing import Preprocessing, Size

Weights = Mapping[str, Tensor]


@dataclass(frozen=True)
class ModelRequest:
    name: str
    pretrained: bool = True  # not when a checkpoint will replace the weights
    n_classes: int | None = None  # if the checkpoint's differ from the architecture's
    n_channels: int | None = None  # likewise
    prompts: Sequence[str] = ()
    features: bool = False  # embeddings are wanted, and not classes
    size: Size | None = None
    dtype: torch.dtype | None = None
    training: Mapping[str, Any] = field(default_factory=dict)  # the checkpoint's own options
    network: Any = None  # if the user has built it

    def head(self, keyword: str) -> dict[str, Any]:
        return {} if self.n_classes is None else {keyword: self.n_classes}


class PerImage(NamedTuple):
    """For a model whose columns differ from image to image."""

    make_task: Callable[[nn.Module, Tensor], nn.Module]
    default_method: str | None = None


class ModelParts(NamedTuple):
    module: nn.Module
    preprocessing: Preprocessing | None  # its library's, if that has one
    class_names: Sequence[str] | None = None
    tokenizer: Any = None  # of a CLIP model
    per_image: PerImage | None = None
    is_retrained: bool = False  # then only the user knows whether that preprocessing still holds
    size: Size | None = None  # if the network takes no other
