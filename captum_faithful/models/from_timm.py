"""This module builds and describes the models of timm.

It also builds "vit-base", which is google/vit-base-patch16-224 in timm's architecture. That is
CoIBA's default model, so it must load without the optional library transformers.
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
from .preprocessing import measure_transform, plain

# These replacements, in this order, turn the key of a ViT's weight in transformers into timm's.
_VIT_KEY_REPLACEMENTS = {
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

# transformers runs Google's ViT with this epsilon in its layer norms, where timm has 1e-6.
_VIT_LAYER_NORM_EPSILON = 1e-12


def from_timm(request: ModelRequest) -> ModelParts:
    """Return a timm model with the preprocessing and the class names of its configuration."""
    if request.name == "vit-base":
        return _default_vit(request)
    network = _create_network(request) if request.network is None else request.network

    config = timm.data.resolve_data_config(dict(request.training_options), model=network)
    transform = timm.data.create_transform(**config)
    n_channels, _, _ = config["input_size"]
    preprocessing = measure_transform(transform, config["interpolation"], n_channels)
    has_right_channels = request.n_channels in (None, preprocessing.n_channels)

    # A network with no classes at all is an encoder, whose head was removed and not retrained.
    has_new_head = network.num_classes not in (0, network.pretrained_cfg.get("num_classes"))
    # Only a network that the user built is judged by its head. A checkpoint is judged on loading.
    is_users_network = request.network is not None
    return ModelParts(
        module=network,
        preprocessing=preprocessing if has_right_channels else None,
        class_names=_class_names(network),
        is_retrained=is_users_network and has_new_head,
    )


def in_timm_names(transformers_weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Convert the weights of a ViT, as transformers saves them, for timm's ViT."""
    weights = {}
    for key, tensor in transformers_weights.items():
        for pattern, replacement in _VIT_KEY_REPLACEMENTS.items():
            key = re.sub(pattern, replacement, key)
        weights[key] = tensor
    # timm computes the query, the key and the value in a single layer.
    query_keys = [key for key in weights if "query" in key]
    for key in query_keys:
        parts = [weights.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        weights[key.replace("query", "qkv")] = torch.cat(parts)
    return weights


def _create_network(request: ModelRequest) -> Any:
    options = request.n_classes_option("num_classes")
    # Other names point to a repository or a folder, as in "hf-hub:..." and "local-dir:...".
    is_builtin_name = ":" not in request.name
    if is_builtin_name:
        _check_exists(request.name)
        if request.size or request.training_options:
            options.update(_input_options(request))
    if request.n_channels is not None:
        options["in_chans"] = request.n_channels
    return timm.create_model(request.name, pretrained=request.pretrained, **options)


def _check_exists(name: str) -> None:
    if timm.is_model(name):
        return
    if Path(name).is_file():
        raise ValueError(f"{name} is a file. Name its architecture, and add --checkpoint.")
    raise ValueError(
        f"timm has no model {name!r}. See timm.list_models(), or put torchvision:, hf:, "
        "open_clip: or python: before the name."
    )


def _input_options(request: ModelRequest) -> dict[str, Any]:
    """Return the options that build a network for the user's size, or for the checkpoint's."""
    defaults = timm.get_pretrained_cfg(request.name).to_dict()
    config = timm.data.resolve_data_config(dict(request.training_options), defaults)
    n_channels, height, width = config["input_size"]
    options = {"in_chans": n_channels}
    if defaults["fixed_input_size"]:
        options["img_size"] = request.size or (height, width)
    return options


def _default_vit(request: ModelRequest) -> ModelParts:
    layer_norm = partial(nn.LayerNorm, eps=_VIT_LAYER_NORM_EPSILON)
    options = request.n_classes_option("num_classes")
    network = timm.create_model("vit_base_patch16_224", norm_layer=layer_norm, **options)
    if request.pretrained:
        file = hf_hub_download("google/vit-base-patch16-224", "model.safetensors")
        network.load_state_dict(in_timm_names(safetensors.torch.load_file(file)))
    # Google's processor resizes the whole image, without a crop.
    preprocessing = plain(resize=(224, 224), normalisation=configured_normalisation([network]))
    return ModelParts(network, preprocessing, _class_names(network))


def _class_names(network: Any) -> Sequence[str] | None:
    """Return the names in the network's configuration, or ImageNet's if it has those classes."""
    names = network.pretrained_cfg.get("label_names")
    if isinstance(names, Mapping):
        # The keys are indices, which JSON has turned into strings.
        name_by_index = {int(index): name for index, name in names.items()}
        return [name_by_index.get(index, f"class {index}") for index in range(network.num_classes)]
    if names is not None:
        return names
    imagenet_subset = timm.data.infer_imagenet_subset(network)
    if not imagenet_subset:
        return None
    info = timm.data.ImageNetInfo(imagenet_subset)
    return [info.index_to_description(index) for index in range(info.num_classes())]
