"""`vit-base`: google/vit-base-patch16-224 in timm's architecture.

It is CoIBA's default model, so it must load without the optional transformers.
"""

import re
from collections.abc import Mapping

import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from torch import Tensor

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
