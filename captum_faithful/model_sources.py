"""One function per library: a model by name, with its own preprocessing and class names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image
from torch import nn

from captum_common.normalisation import IMAGENET, configured_normalisation, make_normalisation

from .default_vit import google_weights
from .extras import import_extra
from .preprocessing import Preprocessing
from .user_code import find_function


@dataclass(frozen=True)
class Wish:
    name: str
    pretrained: bool = True  # not when a checkpoint will replace the weights
    n_classes: int | None = None  # if the checkpoint's differ from the architecture's

    def head(self, keyword: str) -> dict[str, Any]:
        return {} if self.n_classes is None else {keyword: self.n_classes}


class Built(NamedTuple):
    module: nn.Module
    preprocessing: Preprocessing
    class_names: Sequence[str] | None = None
    tokenizer: Any = None  # of a CLIP model


def from_timm(wish: Wish) -> Built:
    import timm

    if wish.name == "vit-base":
        return _default_vit(wish)
    if ":" not in wish.name and not timm.is_model(wish.name):
        if Path(wish.name).is_file():
            raise ValueError(f"{wish.name} is a file. Name its architecture, and add --checkpoint.")
        raise ValueError(
            f"timm has no model {wish.name!r}. See timm.list_models(), or put torchvision:, hf:, "
            "open_clip: or python: before the name."
        )
    module = timm.create_model(wish.name, pretrained=wish.pretrained, **wish.head("num_classes"))
    return Built(module, _timm_preprocessing(module), _timm_class_names(module))


def _default_vit(wish: Wish) -> Built:
    import timm

    norm = partial(nn.LayerNorm, eps=1e-12)
    module = timm.create_model("vit_base_patch16_224", norm_layer=norm, **wish.head("num_classes"))
    if wish.pretrained:
        module.load_state_dict(google_weights())
    preprocessing = Preprocessing(
        resize=(224, 224), normalisation=configured_normalisation([module])
    )
    return Built(module, preprocessing, _timm_class_names(module))


def _timm_class_names(module: Any) -> Sequence[str] | None:
    import timm

    names = module.pretrained_cfg.get("label_names")
    if names is None and (subset := timm.data.infer_imagenet_subset(module)):
        info = timm.data.ImageNetInfo(subset)
        names = [info.index_to_description(index) for index in range(info.num_classes())]
    return names


def _timm_preprocessing(module: nn.Module) -> Preprocessing:
    import timm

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


def from_torchvision(wish: Wish) -> Built:
    from torchvision import models

    if wish.name not in models.list_models(models):
        raise ValueError(f"torchvision has no classifier {wish.name!r}. See its list_models().")
    weights = models.get_model_weights(wish.name).DEFAULT
    chosen = weights if wish.pretrained else None
    options = wish.head("num_classes")
    if wish.name in ("googlenet", "inception_v3") and not wish.pretrained:  # as pretrained ones are
        options |= {"transform_input": True, "aux_logits": wish.name != "googlenet"}
        options |= {"init_weights": False}
    module = models.get_model(wish.name, weights=chosen, **options)
    steps = weights.transforms()
    preprocessing = Preprocessing(
        (steps.crop_size[0], steps.crop_size[0]),
        steps.resize_size[0],
        Image.Resampling[steps.interpolation.name],
        make_normalisation(steps.mean, steps.std, IMAGENET),
    )
    return Built(module, preprocessing, weights.meta["categories"])


def from_transformers(wish: Wish) -> Built:
    transformers = import_extra("transformers")
    classifiers = transformers.AutoModelForImageClassification
    if wish.pretrained:
        module, report = classifiers.from_pretrained(wish.name, output_loading_info=True)
        if report["missing_keys"]:
            raise ValueError(
                f"{wish.name} has no trained classifier head ({min(report['missing_keys'])} would "
                "be random). Choose a model fine-tuned for classification, or pass a checkpoint."
            )
    else:
        config = transformers.AutoConfig.from_pretrained(wish.name, **wish.head("num_labels"))
        module = classifiers.from_config(config)
    processor = transformers.AutoImageProcessor.from_pretrained(wish.name)
    names = [label for _, label in sorted(module.config.id2label.items())]
    return Built(module.float(), _transformers_preprocessing(processor), names)


def _transformers_preprocessing(processor: Any) -> Preprocessing:
    def both(size: Any) -> tuple[int, int]:
        shorter = size.get("shortest_edge")
        return (shorter, shorter) if shorter else (size["height"], size["width"])

    if getattr(processor, "do_flip_channel_order", False):
        raise ValueError(
            "This model takes BGR images. Wrap it, and load it as python:module:function."
        )
    cropping = getattr(processor, "do_center_crop", False)
    size = both(processor.crop_size if cropping else processor.size)
    resize: int | tuple[int, int] = processor.size.get("shortest_edge") or both(processor.size)
    if share := getattr(processor, "crop_pct", None):  # ConvNeXt's rule, which ResNet shares
        resize = int(size[0] / share) if size[0] < 384 else size
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    resample = Image.Resampling(int(processor.resample))
    return Preprocessing(size, resize, resample, make_normalisation(mean, std, IMAGENET))


def from_open_clip(wish: Wish) -> Built:
    """`ViT-B-32/laion2b_s34b_b79k`, a bare architecture for its first weights, or `hf-hub:...`."""
    open_clip = import_extra("open_clip")
    name, tag = wish.name, None
    if ":" not in name:
        name, _, tag = name.partition("/")
        if name not in open_clip.list_models():
            raise ValueError(f"open_clip has no model {name!r}. See open_clip.list_pretrained().")
        tag = tag or next(iter(open_clip.list_pretrained_tags_by_model(name)), None)
        if tag is None and wish.pretrained:
            raise ValueError(f"open_clip has no weights for {name!r}. Pass a checkpoint.")
    # open_clip only warns when weights trained with QuickGELU go into a model without it.
    quick = bool(tag and open_clip.get_pretrained_cfg(name, tag).get("quick_gelu"))
    module = open_clip.create_model(name, tag, load_weights=wish.pretrained, force_quick_gelu=quick)
    config = open_clip.get_model_preprocess_cfg(module)
    size = config["size"]
    size = (size, size) if isinstance(size, int) else tuple(size)
    preprocessing = Preprocessing(
        size,
        size if config.get("resize_mode") == "squash" else min(size),
        Image.Resampling[config.get("interpolation", "bicubic").upper()],
        make_normalisation(config["mean"], config["std"], IMAGENET),
    )
    return Built(module, preprocessing, tokenizer=open_clip.get_tokenizer(name))


def from_python(wish: Wish) -> Built:
    """`module:function`, which takes no arguments and returns the network."""
    module = find_function(wish.name)()
    if not isinstance(module, nn.Module):
        raise ValueError(f"{wish.name} must be a function that returns a torch.nn.Module.")
    return from_network(module)


def from_network(module: nn.Module) -> Built:
    first = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    preprocessing = Preprocessing(
        normalisation=configured_normalisation([module]),
        n_channels=1 if first is not None and first.in_channels == 1 else 3,
    )
    if hasattr(module, "pretrained_cfg"):
        preprocessing = _timm_preprocessing(module)
    return Built(module, preprocessing, getattr(module, "class_names", None))


SOURCES: dict[str, Callable[[Wish], Built]] = {
    "timm": from_timm,
    "torchvision": from_torchvision,
    "hf": from_transformers,
    "open_clip": from_open_clip,
    "python": from_python,
}
