"""One small member of every family of image classifiers in timm, torchvision and transformers."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import timm
import torch
import torchvision
from torch import nn

N_CLASSES = 64
_SIZE_WORDS = ("zepto", "atto", "femto", "pico", "nano", "xxs", "xx", "tiny", "xs", "small", "base")

# Where the name misleads.
_SMALLEST = ("efficientnet_b0", "fasternet_t0", "iformer_t", "tnt_s_patch16_224", "halonet26t")
_SMALLEST += ("samvit_base_patch16_224", "regnet_x_400mf", "vit_b_32", "swin_t", "maxvit_t")
_WITHOUT_A_SMALL_MEMBER = ("beit", "deepseek", "gemma4", "naflexvit", "qwen3", "samvit", "tnt")
# timm's own; one that needs a compiled package; and those that take no whole image.
_LEFT_OUT = ("timm_wrapper", "dinat", "imagegpt", "shieldgemma2", "siglip2")


class Family(NamedTuple):
    name: str
    build: Callable[[], tuple[nn.Module, int]]  # a model with random weights, and its image size


def _timm(name: str) -> tuple[nn.Module, int]:
    options = {"depth": 3} if name.startswith(_WITHOUT_A_SMALL_MEMBER) else {}
    options |= {"img_size": 224} if name.startswith(("deepseek", "gemma4", "qwen3")) else {}
    model = timm.create_model(name, num_classes=N_CLASSES, **options)
    return model, options.get("img_size", model.default_cfg["input_size"][-1])


def _timm_families() -> Iterator[Family]:
    for module in timm.list_modules():
        if names := timm.list_models(module=module):
            yield Family(f"timm/{(name := min(names, key=_likely_size))}", partial(_timm, name))


def _likely_size(name: str) -> tuple[int, float, int]:
    """Judged by the name, since building all of timm's models to count their weights is slow."""
    word = next((rank for rank, word in enumerate(_SIZE_WORDS) if word in name), len(_SIZE_WORDS))
    large = bool(re.search("large|huge|giant|enormous|_x?l($|_)|384|448|512", name))
    numbers = [float(f"0.{n}" if n[0] == "0" else n) for n in re.findall(r"\d+", name)]
    return -1 if name in _SMALLEST else word + 20 * large, sum(numbers), len(name)


def _torchvision(name: str) -> tuple[nn.Module, int]:
    options = (
        {"aux_logits": False, "init_weights": False}
        if name in ("googlenet", "inception_v3")
        else {}
    )
    model = torchvision.models.get_model(name, num_classes=N_CLASSES, **options)
    return model, 299 if name == "inception_v3" else 224


def _torchvision_families() -> Iterator[Family]:
    by_module: dict[str, list[str]] = {}
    for name in torchvision.models.list_models(torchvision.models):
        by_module.setdefault(torchvision.models.get_model_builder(name).__module__, []).append(name)
    for names in by_module.values():
        name = min(names, key=_likely_size)
        yield Family(f"torchvision/{name}", partial(_torchvision, name))


def _transformers(kind: str, class_name: str) -> tuple[nn.Module, int]:
    import transformers

    config = transformers.AutoConfig.for_model(kind, num_labels=N_CLASSES)
    vision: Any = getattr(config, "vision_config", config)
    if isinstance(getattr(vision, "hidden_size", None), int) and not hasattr(vision, "depths"):
        small = {"hidden_size": 96, "intermediate_size": 192, "num_attention_heads": 3}
        for name, value in {**small, "num_hidden_layers": 3}.items():
            if isinstance(getattr(vision, name, None), int):
                setattr(vision, name, value)
    size = getattr(vision, "image_size", 224)
    return getattr(transformers, class_name)(config), size if isinstance(size, int) else size[0]


def _transformers_families() -> Iterator[Family]:
    from transformers.models.auto import modeling_auto

    for kind, names in modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES.items():
        if kind not in _LEFT_OUT:
            class_name = names if isinstance(names, str) else names[0]
            yield Family(f"transformers/{kind}", partial(_transformers, kind, class_name))


def families() -> list[Family]:
    return [*_timm_families(), *_torchvision_families(), *_transformers_families()]


@torch.no_grad()
def wake(model: nn.Module, images: torch.Tensor) -> nn.Module:
    """Untrained models start with weights of zero that switch whole branches off, and with batch
    statistics that let the signal die out."""
    for name, weight in model.named_parameters():
        if weight.abs().max() < 1e-3 and not re.search("bias|beta|pos|token", name):
            weight.normal_(0, 0.02) if weight.squeeze().ndim > 1 else weight.fill_(0.2)
    model.eval()
    norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        model(images)
    return model.eval()
