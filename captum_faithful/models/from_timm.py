"""A timm model by name."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import timm
from PIL import Image
from torch import nn

from captum_common.normalisation import IMAGENET, configured_normalisation, make_normalisation

from .default_vit import google_weights
from .parts import ModelParts, ModelRequest
from .preprocessing import Preprocessing


def from_timm(request: ModelRequest) -> ModelParts:
    if request.name == "vit-base":
        return _default_vit(request)
    if ":" not in request.name and not timm.is_model(request.name):
        if Path(request.name).is_file():
            raise ValueError(
                f"{request.name} is a file. Name its architecture, and add --checkpoint."
            )
        raise ValueError(
            f"timm has no model {request.name!r}. See timm.list_models(), or put torchvision:, "
            "hf:, open_clip: or python: before the name."
        )
    module = timm.create_model(
        request.name, pretrained=request.pretrained, **request.head("num_classes")
    )
    return ModelParts(module, timm_preprocessing(module), _timm_class_names(module))


def _default_vit(request: ModelRequest) -> ModelParts:
    norm = partial(nn.LayerNorm, eps=1e-12)
    module = timm.create_model(
        "vit_base_patch16_224", norm_layer=norm, **request.head("num_classes")
    )
    if request.pretrained:
        module.load_state_dict(google_weights())
    preprocessing = Preprocessing(
        resize=(224, 224), normalisation=configured_normalisation([module])
    )
    return ModelParts(module, preprocessing, _timm_class_names(module))


def _timm_class_names(module: Any) -> Sequence[str] | None:
    names = module.pretrained_cfg.get("label_names")
    if names is None and (subset := timm.data.infer_imagenet_subset(module)):
        info = timm.data.ImageNetInfo(subset)
        names = [info.index_to_description(index) for index in range(info.num_classes())]
    return names


def timm_preprocessing(module: nn.Module) -> Preprocessing:
    config = timm.data.resolve_model_data_config(module)
    n_channels, height, width = config["input_size"]
    scaled = int(height / config["crop_pct"]), int(width / config["crop_pct"])
    squash = config["crop_mode"] == "squash" or height != width
    return Preprocessing(
        (height, width),
        scaled if squash else scaled[0],
        Image.Resampling[config["interpolation"].upper()],
        make_normalisation(config["mean"], config["std"], IMAGENET),
        n_channels,
    )
