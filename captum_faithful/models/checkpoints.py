"""Fine-tuned weights from a file, without running any code that it holds."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

Weights = Mapping[str, Tensor]
_CONTAINERS = ("state_dict", "model_state_dict", "model", "net")
_TRAINING_AIDS = r"\w*(loss|criterion|metric|accuracy)"
_KEYS_NAMED = 3


def read_weights(path: Path) -> Weights:
    """The tensors of a safetensors file, a state dict, or a Lightning or training checkpoint."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no checkpoint file at {path}.")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, safetensors.SafetensorError) as error:
        raise ValueError(
            f"{path} is damaged, or holds more than weights; pickled objects are not loaded, since "
            "they can run code. Save it again with torch.save(model.state_dict(), path)."
        ) from error
    if isinstance(content, Mapping):
        nested = (content[key] for key in _CONTAINERS if isinstance(content.get(key), Mapping))
        content = next(nested, content)
        if weights := {str(k): v for k, v in content.items() if isinstance(v, Tensor)}:
            return weights
    raise ValueError(f"{path} holds no state dict. Save model.state_dict() instead.")


def without_wrappers(weights: Weights, model: nn.Module) -> Weights:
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
    theirs = without_wrappers(weights, model).get(last)
    return None if theirs is None or len(theirs) == len(model.state_dict()[last]) else len(theirs)


def load_weights(model: nn.Module, weights: Weights) -> None:
    """Load every tensor, or refuse: a model that is partly random would still give maps."""
    weights, wanted = without_wrappers(weights, model), model.state_dict()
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
            "Name the architecture that it was trained with."
        )
    model.load_state_dict(weights, strict=False)
