"""A timm model.

`vit-base`: google/vit-base-patch16-224 in timm's architecture.

It is CoIBA's default model, so it must load without the optional transformers.
"""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from huggingface_hub import hf_hub_download
from torch import Tensor, nn

from captum_common.normalisation import configured_normalisation

from .loaded import ModelParts, ModelRequest
from .preprocessing import measured, plain

_RENAMED = {
    r"^vit\.(embeddings\.)?": "",
    r"^encoder\.layer": "blocks",
    r"^classifier": "head",
    r"^layernorm": "norm",
    r"^position_embeddings": "pos_embed",
    r"^patch_embeddings\.projection": "patch_embed.proj",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"attention\.output\.dense": "attn.proj",
    r"attention\.attention": "attn",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
}


def google_weights() -> Mapping[str, Tensor]:
    file = hf_hub_download("google/vit-base-patch16-224", "model.safetensors")
    return in_timm_names(safetensors.torch.load_file(file))


def in_timm_names(saved: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """The weights of a ViT as transformers saves them, for timm's."""
    weights = {}
    for key, value in saved.items():
        for pattern, replacement in _RENAMED.items():
            key = re.sub(pattern, replacement, key)
        weights[key] = value
    for key in [key for key in weights if "query" in key]:
        parts = [weights.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        weights[key.replace("query", "qkv")] = torch.cat(parts)
    return weights


def from_timm(request: ModelRequest) -> ModelParts:
    if request.name == "vit-base":
        return _default_vit(request)
    module = _created(request) if request.network is None else request.network
    config = timm.data.resolve_data_config(dict(request.training), model=module)
    transform = timm.data.create_transform(**config)
    preprocessing = measured(transform, config["interpolation"], config["input_size"][0])
    has_new_head = module.num_classes not in (0, module.pretrained_cfg.get("num_classes"))
    return ModelParts(
        module,
        preprocessing if request.n_channels in (None, preprocessing.n_channels) else None,
        _class_names(module),
        is_retrained=request.network is not None and has_new_head,
    )


def _created(request: ModelRequest) -> Any:
    name, options = request.name, request.head("num_classes")
    if ":" not in name and not timm.is_model(name):
        if Path(name).is_file():
            raise ValueError(f"{name} is a file. Name its architecture, and add --checkpoint.")
        raise ValueError(
            f"timm has no model {name!r}. See timm.list_models(), or put torchvision:, hf:, "
            "open_clip: or python: before the name."
        )
    if ":" not in name and (request.size or request.training):
        own = timm.get_pretrained_cfg(name).to_dict()
        channels, *size = timm.data.resolve_data_config(dict(request.training), own)["input_size"]
        options["in_chans"] = channels
        options |= {"img_size": request.size or tuple(size)} if own["fixed_input_size"] else {}
    if request.n_channels is not None:
        options["in_chans"] = request.n_channels
    return timm.create_model(name, pretrained=request.pretrained, **options)


def _default_vit(request: ModelRequest) -> ModelParts:
    norm = partial(nn.LayerNorm, eps=1e-12)
    module = timm.create_model(
        "vit_base_patch16_224", norm_layer=norm, **request.head("num_classes")
    )
    if request.pretrained:
        module.load_state_dict(google_weights())
    preprocessing = plain(resize=(224, 224), normalisation=configured_normalisation([module]))
    return ModelParts(module, preprocessing, _class_names(module))


def _class_names(module: Any) -> Sequence[str] | None:
    names = module.pretrained_cfg.get("label_names")
    if isinstance(names, Mapping):  # by index, which JSON has made a string
        names = {int(index): name for index, name in names.items()}
        return [names.get(index, f"class {index}") for index in range(module.num_classes)]
    if names is None and (subset := timm.data.infer_imagenet_subset(module)):
        info = timm.data.ImageNetInfo(subset)
        names = [info.index_to_description(index) for index in range(info.num_classes())]
    return names
