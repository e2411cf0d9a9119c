"""Fine-tuned weights from a file, without running any code that it holds."""

import pickle
import re
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from .loaded import Weights

_CONTAINERS = ("state_dict", "model_state_dict", "model", "net")
_AVERAGED = ("state_dict_ema", "model_ema")  # which timm prefers
_TRAINING_AIDS = r"\w*(loss|criterion|metric|accuracy|n_averaged)"
_KEYS_NAMED = 3


def read_checkpoint(path: Path) -> Mapping[str, Any]:
    """A safetensors file, a state dict, or a Lightning or training checkpoint."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no checkpoint file at {path}.")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals([Namespace]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, safetensors.SafetensorError) as error:
        raise ValueError(
            f"{path} holds more than weights (a NumPy number is enough), or is damaged. Pickled "
            "objects are not loaded, since they can run code. Save it again with "
            "torch.save(model.state_dict(), path)."
        ) from error
    return content if isinstance(content, Mapping) else {}


def training_options(content: Mapping[str, Any]) -> dict[str, Any]:
    """Those of timm's train.py, which is known by its key "arch"."""
    return (
        vars(content["args"]) if "arch" in content and hasattr(content.get("args"), "model") else {}
    )


def weights_for(model: nn.Module, content: Mapping[str, Any]) -> Weights:
    keys = _AVERAGED * hasattr(model, "pretrained_cfg") + _CONTAINERS
    found = next((content[key] for key in keys if isinstance(content.get(key), Mapping)), content)
    if weights := {str(key): value for key, value in found.items() if isinstance(value, Tensor)}:
        return _without_wrappers(weights, model)
    raise ValueError("The checkpoint holds no state dict. Save model.state_dict() instead.")


def _without_wrappers(weights: Weights, model: nn.Module) -> Weights:
    """Drop the prefix that Lightning, DataParallel or torch.compile put before every key."""
    wanted = model.state_dict().keys()
    first = next(iter(wanted), "")
    prefixes = [key.removesuffix(first) for key in weights if f".{key}".endswith(f".{first}")]
    prefix = max(prefixes, key=lambda p: sum(p + key in weights for key in wanted), default="")
    # Another key outside the prefix may be a new head, so it stays and is refused.
    kept = (key for key in weights if key.startswith(prefix) or not re.match(_TRAINING_AIDS, key))
    return {
        key.removeprefix(prefix) if key.startswith(prefix) else f"<outer>.{key}": weights[key]
        for key in kept
    }


def changed_class_count(weights: Weights, model: nn.Module) -> int | None:
    """The checkpoint's number of classes, if its last layer has another size than the model's."""
    last = [key for key, value in model.state_dict().items() if value.ndim >= 2][-1]
    theirs = weights.get(last)
    return None if theirs is None or len(theirs) == len(model.state_dict()[last]) else len(theirs)


def changed_channel_count(weights: Weights, model: nn.Module) -> int | None:
    """Return the checkpoint's number of input channels, if timm's first layer has another."""
    first = getattr(model, "pretrained_cfg", {}).get("first_conv")
    key = f"{first[0] if isinstance(first, tuple | list) else first}.weight"
    if key not in weights or weights[key].shape[1] == model.state_dict()[key].shape[1]:
        return None
    return weights[key].shape[1]


def load_weights(model: nn.Module, weights: Weights) -> None:
    """Load every tensor, or refuse: a model that is partly random would still give maps."""
    wanted = model.state_dict()
    if hasattr(model, "name_or_path") and weights.keys() != wanted.keys():
        weights = _as_in_memory(weights, model)
    problems = {
        "missing": [k for k in wanted if k not in weights and "num_batches_tracked" not in k],
        "unexpected": [key for key in weights if key not in wanted],
        "of another shape": [
            k for k in wanted if k in weights and weights[k].shape != wanted[k].shape
        ],
    }
    found = [
        f"{len(keys)} {kind} ({', '.join(keys[:_KEYS_NAMED])})"
        for kind, keys in problems.items()
        if keys
    ]
    if found:
        raise ValueError(
            f"The checkpoint's keys do not match the model: {'; '.join(found)}. "
            "Name the architecture that it was trained with, and its --size."
        )
    model.load_state_dict(weights, strict=False)


def _as_in_memory(weights: Weights, module: Any) -> Weights:
    """transformers saves weights under other names than its modules have."""
    options = {"output_loading_info": True, "ignore_mismatched_sizes": True}
    loaded, report = type(module).from_pretrained(
        None, config=module.config, state_dict=dict(weights), **options
    )
    random = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
    found = {key: value for key, value in loaded.state_dict().items() if key not in random}
    return found | dict.fromkeys(report["unexpected_keys"], Tensor())
