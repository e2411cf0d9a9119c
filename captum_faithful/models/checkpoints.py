"""This module loads fine-tuned weights from a file, without running any code that it holds.

The file may be in the safetensors format, or hold a state dict, or be the checkpoint of Lightning
or of a training script, which has the state dict under one of its keys.
"""

import pickle
import re
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from .from_user import is_from_timm, owner_of_weights
from .loaded import Builder, ModelParts, ModelRequest

Weights = Mapping[str, Tensor]

# Training scripts save the state dict under one of these keys.
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "net")

# timm's script may also save a moving average of the weights, which timm's own loader prefers.
_AVERAGED_STATE_DICT_KEYS = ("state_dict_ema", "model_ema")

# A training wrapper, such as a LightningModule, may save tensors under such keys beside those of
# its network. They play no part in a prediction.
_TRAINING_ONLY_KEY = re.compile(r"\w*(loss|criterion|metric|accuracy|n_averaged)")

# The error for a checkpoint that does not fit names this many keys of each kind.
_MOST_KEYS_NAMED = 3


def build_with_checkpoint(build: Builder, request: ModelRequest, path: Path) -> ModelParts:
    """Build a network that fits the checkpoint's classes and channels, and load the weights."""
    checkpoint = _read_checkpoint(path)
    request = replace(request, pretrained=False, training_options=_training_options(checkpoint))

    # The weights can be interpreted only by comparing them with a network. If they turn out to
    # have other numbers of classes or channels, the network is built a second time.
    parts = build(request)
    network = owner_of_weights(parts.module)
    weights = _without_wrapper_prefix(_state_dict_in(checkpoint, network), network)
    n_classes = _changed_class_count(weights, network)
    n_channels = _changed_channel_count(weights, network)
    if n_classes or n_channels:
        parts = build(replace(request, n_classes=n_classes, n_channels=n_channels))
    _load_all_weights(owner_of_weights(parts.module), weights)

    # `is_retrained` obliges the user to describe the preprocessing. That is needless if timm's
    # training script wrote the checkpoint, since it saves its preprocessing with the weights.
    knows_preprocessing = bool(request.training_options) and is_from_timm(network)
    return parts._replace(is_retrained=not knows_preprocessing)


def _read_checkpoint(path: Path) -> Mapping[str, Any]:
    """Return the mapping in the file, or an empty one if it holds something else."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no checkpoint file at {path}.")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        # timm's script saves its options as a Namespace, which is harmless to unpickle.
        with torch.serialization.safe_globals([Namespace]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, safetensors.SafetensorError) as error:
        raise ValueError(
            f"{path} holds more than weights (a NumPy number is enough), or is damaged. Pickled "
            "objects are not loaded, since they can run code. Save it again with "
            "torch.save(model.state_dict(), path)."
        ) from error
    return content if isinstance(content, Mapping) else {}


def _training_options(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of timm's train.py if it wrote the checkpoint, or else none."""
    is_from_timm_script = "arch" in checkpoint and hasattr(checkpoint.get("args"), "model")
    return vars(checkpoint["args"]) if is_from_timm_script else {}


def _state_dict_in(checkpoint: Mapping[str, Any], network: nn.Module) -> Weights:
    """Return the tensors under one of the usual keys, or else those of the checkpoint itself."""
    keys: tuple[str, ...] = _STATE_DICT_KEYS
    if is_from_timm(network):
        keys = _AVERAGED_STATE_DICT_KEYS + keys
    nested_dicts = [checkpoint[key] for key in keys if isinstance(checkpoint.get(key), Mapping)]
    state_dict = nested_dicts[0] if nested_dicts else checkpoint
    weights = {str(key): value for key, value in state_dict.items() if isinstance(value, Tensor)}
    if not weights:
        raise ValueError("The checkpoint holds no state dict. Save model.state_dict() instead.")
    return weights


def _without_wrapper_prefix(weights: Weights, network: nn.Module) -> Weights:
    """Drop the prefix that Lightning, DataParallel or torch.compile put before every key."""
    prefix = _wrapper_prefix(weights, network)
    renamed = {}
    for key, tensor in weights.items():
        if key.startswith(prefix):
            renamed[key.removeprefix(prefix)] = tensor
        elif not _TRAINING_ONLY_KEY.match(key):
            # This tensor lies outside the network, and may belong to a head that the wrapper adds.
            # It gets a key that no network has, so that the checkpoint is refused.
            renamed[f"<outer>.{key}"] = tensor
    return renamed


def _wrapper_prefix(weights: Weights, network: nn.Module) -> str:
    """Return the prefix, such as "module.", under which most of the network's keys are found."""
    network_keys = network.state_dict().keys()
    first_key = next(iter(network_keys), "")
    prefixes = [
        key.removesuffix(first_key)
        for key in weights
        if key == first_key or key.endswith(f".{first_key}")
    ]

    def count_matching_keys(prefix: str) -> int:
        return sum(prefix + key in weights for key in network_keys)

    return max(prefixes, key=count_matching_keys, default="")


def _changed_class_count(weights: Weights, network: nn.Module) -> int | None:
    """Return the checkpoint's number of classes if it differs from the network's, or else None."""
    state_dict = network.state_dict()
    matrix_keys = [key for key, tensor in state_dict.items() if tensor.ndim >= 2]
    head_key = matrix_keys[-1]
    if head_key not in weights:
        return None
    n_classes = len(weights[head_key])
    return None if n_classes == len(state_dict[head_key]) else n_classes


def _changed_channel_count(weights: Weights, network: nn.Module) -> int | None:
    """Return the checkpoint's number of input channels if it differs from a timm network's."""
    first_layer = getattr(network, "pretrained_cfg", {}).get("first_conv")
    if isinstance(first_layer, tuple | list):  # Several layers read the image.
        first_layer = first_layer[0]
    key = f"{first_layer}.weight"
    if key not in weights:
        return None
    n_channels = weights[key].shape[1]
    return None if n_channels == network.state_dict()[key].shape[1] else n_channels


def _load_all_weights(network: nn.Module, weights: Weights) -> None:
    """Load every tensor or raise an error, since a partly random model would still give maps."""
    state_dict = network.state_dict()
    is_from_transformers = hasattr(network, "name_or_path")
    if is_from_transformers and weights.keys() != state_dict.keys():
        weights = _renamed_by_transformers(weights, network)
    if mismatches := _describe_mismatches(weights, state_dict):
        raise ValueError(
            f"The checkpoint's keys do not match the model: {'; '.join(mismatches)}. "
            "Name the architecture that it was trained with, and its --size."
        )
    # The keys have been checked, and only batch normalisation's counters may be missing.
    network.load_state_dict(weights, strict=False)


def _describe_mismatches(weights: Weights, state_dict: Weights) -> list[str]:
    """Return a phrase such as "2 missing (a, b)" for each way in which the weights do not fit."""
    # Batch normalisation does not need its counter of batches to predict.
    required_keys = [key for key in state_dict if "num_batches_tracked" not in key]
    shared_keys = [key for key in state_dict if key in weights]
    keys_by_fault = {
        "missing": [key for key in required_keys if key not in weights],
        "unexpected": [key for key in weights if key not in state_dict],
        "of another shape": [
            key for key in shared_keys if weights[key].shape != state_dict[key].shape
        ],
    }
    return [
        f"{len(keys)} {fault} ({', '.join(keys[:_MOST_KEYS_NAMED])})"
        for fault, keys in keys_by_fault.items()
        if keys
    ]


def _renamed_by_transformers(weights: Weights, network: Any) -> Weights:
    """Return the weights under the names of the network's modules.

    transformers saves some weights under other names, and only its own loader translates them.
    That loader hides faults: it fills missing or misshapen weights with random values, and drops
    unexpected ones. The result omits the random weights and includes the unexpected keys, so that
    the caller still finds the faults and reports them.
    """
    copy, report = type(network).from_pretrained(
        None,
        config=network.config,
        state_dict=dict(weights),
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    random_keys = set(report["missing_keys"])
    random_keys.update(key for key, *_ in report["mismatched_keys"])
    renamed = {key: tensor for key, tensor in copy.state_dict().items() if key not in random_keys}
    for key in report["unexpected_keys"]:
        renamed[key] = torch.empty(0)
    return renamed
