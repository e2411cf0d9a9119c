"""Build one small member of every family of image classifiers, with random weights.

The families are those of timm, torchvision and transformers.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import timm
import torch
import torchvision
from torch import Tensor, nn

N_CLASSES = 64
DEFAULT_SIZE = 224

# Models' names tell their size by these words, which run from the smallest to the largest.
_SIZE_WORDS = ("zepto", "atto", "femto", "pico", "nano", "xxs", "xx", "tiny", "xs", "small", "base")
_LARGE_NAME = re.compile("large|huge|giant|enormous|_x?l($|_)|384|448|512")
# These are taken for their families, in which the names mislead.
_SMALLEST_MEMBERS = (
    "efficientnet_b0",
    "fasternet_t0",
    "iformer_t",
    "tnt_s_patch16_224",
    "halonet26t",
    "samvit_base_patch16_224",
    "regnet_x_400mf",
    "vit_b_32",
    "swin_t",
    "maxvit_t",
)
# timm has only large members of these families, so they are cut to three blocks.
_ONLY_DEEP = ("beit", "deepseek", "gemma4", "naflexvit", "qwen3", "samvit", "tnt")
_ONLY_FOR_LARGE_IMAGES = ("deepseek", "gemma4", "qwen3")
# The first wraps timm's models, DiNAT needs a compiled package, and the rest take no whole image.
_LEFT_OUT_OF_TRANSFORMERS = ("timm_wrapper", "dinat", "imagegpt", "shieldgemma2", "siglip2")
_SMALL_TRANSFORMER = {
    "hidden_size": 96,
    "intermediate_size": 192,
    "num_attention_heads": 3,
    "num_hidden_layers": 3,
}


class Family(NamedTuple):
    """A family's `build` returns a small member, and the size of the images that this takes."""

    name: str
    build: Callable[[], tuple[nn.Module, int]]


def families() -> list[Family]:
    return [*_timm_families(), *_torchvision_families(), *_transformers_families()]


@torch.no_grad()
def wake(model: nn.Module, images: Tensor) -> nn.Module:
    """Make an untrained model respond to its input, and return it in eval mode.

    Such a model has weights of zero that switch whole branches off, and batch statistics that let
    the signal die out. The first are replaced, and the second are measured on `images`.
    """
    for name, weight in model.named_parameters():
        may_be_zero = re.search("bias|beta|pos|token", name)
        if weight.abs().max() < 1e-3 and not may_be_zero:
            _replace_zeros(weight)
    model.eval()
    batch_norms = [
        module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)
    ]
    for batch_norm in batch_norms:
        batch_norm.train()
        batch_norm.momentum = 1.0  # One batch then replaces the running statistics.
    if batch_norms:
        model(images)
    return model.eval()


def _replace_zeros(weight: Tensor) -> None:
    is_matrix = weight.squeeze().ndim > 1
    if is_matrix:
        weight.normal_(0, 0.02)
    else:  # It scales the channels of a branch.
        weight.fill_(0.2)


def _timm_families() -> Iterator[Family]:
    for module in timm.list_modules():
        names = timm.list_models(module=module)
        if names:
            name = min(names, key=_likely_size)
            yield Family(f"timm/{name}", partial(_build_timm, name))


def _build_timm(name: str) -> tuple[nn.Module, int]:
    options = {}
    if name.startswith(_ONLY_DEEP):
        options["depth"] = 3
    if name.startswith(_ONLY_FOR_LARGE_IMAGES):
        options["img_size"] = DEFAULT_SIZE
    model = timm.create_model(name, num_classes=N_CLASSES, **options)
    size = options.get("img_size", model.default_cfg["input_size"][-1])
    return model, size


def _torchvision_families() -> Iterator[Family]:
    names_by_module = defaultdict(list)
    for name in torchvision.models.list_models(torchvision.models):
        builder = torchvision.models.get_model_builder(name)
        names_by_module[builder.__module__].append(name)
    for names in names_by_module.values():
        name = min(names, key=_likely_size)
        yield Family(f"torchvision/{name}", partial(_build_torchvision, name))


def _build_torchvision(name: str) -> tuple[nn.Module, int]:
    options = {}
    if name in ("googlenet", "inception_v3"):
        options = {"aux_logits": False, "init_weights": False}
    model = torchvision.models.get_model(name, num_classes=N_CLASSES, **options)
    size = 299 if name == "inception_v3" else DEFAULT_SIZE
    return model, size


def _transformers_families() -> Iterator[Family]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

    for model_type, class_names in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES.items():
        if model_type not in _LEFT_OUT_OF_TRANSFORMERS:
            class_name = class_names if isinstance(class_names, str) else class_names[0]
            build = partial(_build_transformers, model_type, class_name)
            yield Family(f"transformers/{model_type}", build)


def _build_transformers(model_type: str, class_name: str) -> tuple[nn.Module, int]:
    import transformers

    config = transformers.AutoConfig.for_model(model_type, num_labels=N_CLASSES)
    vision_config = getattr(config, "vision_config", config)
    # A model with several stages is left as it is, since their widths depend on each other.
    has_one_width = isinstance(getattr(vision_config, "hidden_size", None), int)
    has_stages = hasattr(vision_config, "depths")
    if has_one_width and not has_stages:
        for setting, value in _SMALL_TRANSFORMER.items():
            if isinstance(getattr(vision_config, setting, None), int):
                setattr(vision_config, setting, value)
    size = getattr(vision_config, "image_size", DEFAULT_SIZE)
    if not isinstance(size, int):
        size = size[0]
    model_class = getattr(transformers, class_name)
    return model_class(config), size


def _likely_size(name: str) -> tuple[int, float, int]:
    """Return a key that sorts small models first: by a name's words, numbers and then length.

    Building all of timm's models to count their weights would be too slow.
    """
    # A leading zero marks a multiplier of the width, so "050" stands for a fraction.
    numbers = [
        float(f"0.{digits}") if digits.startswith("0") else float(digits)
        for digits in re.findall(r"\d+", name)
    ]
    return _rank_by_words(name), sum(numbers), len(name)


def _rank_by_words(name: str) -> int:
    if name in _SMALLEST_MEMBERS:
        return -1
    ranks = [rank for rank, word in enumerate(_SIZE_WORDS) if word in name]
    rank = min(ranks, default=len(_SIZE_WORDS))
    if _LARGE_NAME.search(name):
        rank += len(_SIZE_WORDS) + 1  # It then comes after every name that is not large.
    return rank
