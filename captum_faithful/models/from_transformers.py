"""A Hugging Face classifier by name."""

from typing import Any

from PIL import Image

from captum_common.normalisation import IMAGENET, make_normalisation

from ..extras import import_extra
from .parts import ModelParts, ModelRequest
from .preprocessing import Preprocessing


def from_transformers(request: ModelRequest) -> ModelParts:
    transformers = import_extra("transformers")
    classifiers = transformers.AutoModelForImageClassification
    if request.pretrained:
        module, report = classifiers.from_pretrained(request.name, output_loading_info=True)
        if report["missing_keys"]:
            raise ValueError(
                f"{request.name} has no trained classifier head ({min(report['missing_keys'])} "
                "would be random). Choose one fine-tuned for classification, or pass a checkpoint."
            )
    else:
        config = transformers.AutoConfig.from_pretrained(request.name, **request.head("num_labels"))
        module = classifiers.from_config(config)
    processor = transformers.AutoImageProcessor.from_pretrained(request.name)
    names = [label for _, label in sorted(module.config.id2label.items())]
    return ModelParts(module.float(), _transformers_preprocessing(processor), names)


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
