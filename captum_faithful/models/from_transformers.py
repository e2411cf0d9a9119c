"""A Hugging Face model by name. Its configuration tells its task."""

from dataclasses import replace
from typing import Any

from PIL import Image

from captum_common.normalisation import IMAGENET, make_normalisation

from ..extras import import_extra
from ..tasks.answer import Answer
from ..tasks.detections import Detections
from .parts import ModelParts, ModelRequest, PerImage
from .preprocessing import Preprocessing

# A detector's own 800 pixels would cost a CPU seconds a query, as a language model does anyway.
_WHOLE_IMAGE = Preprocessing((384, 384), (384, 384), any_shape=True)
_FEW_QUERIES = "mhe:n_samples=128,grid_size=5,fit=False"


def from_transformers(request: ModelRequest) -> ModelParts:
    transformers = import_extra("transformers")
    config = transformers.AutoConfig.from_pretrained(request.name, **request.head("num_labels"))
    architecture = "".join(config.architectures or ())
    if architecture.endswith("ForConditionalGeneration"):
        return _answerer(transformers, request, config)
    processor = transformers.AutoImageProcessor.from_pretrained(request.name)
    names = [label for _, label in sorted(config.id2label.items())]
    if architecture.endswith("ForObjectDetection"):
        module = _trained(transformers.AutoModelForObjectDetection, request, config)
        whole = replace(_WHOLE_IMAGE, normalisation=_normalisation(processor))
        return ModelParts(module, whole, names, per_image=PerImage(Detections))
    preprocessing = _transformers_preprocessing(processor)
    if request.prompts and hasattr(config, "text_config"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(request.name)
        module = _trained(transformers.AutoModel, request, config)
        return ModelParts(module, preprocessing, tokenizer=tokenizer)
    if request.features:
        return ModelParts(_trained(transformers.AutoModel, request, config), preprocessing)
    module = _trained(transformers.AutoModelForImageClassification, request, config)
    return ModelParts(module, preprocessing, names)


def _trained(kind: Any, request: ModelRequest, config: Any) -> Any:
    if not request.pretrained:
        return kind.from_config(config).float()
    module, report = kind.from_pretrained(request.name, output_loading_info=True)
    if report["missing_keys"]:
        raise ValueError(
            f"{request.name} has no trained classifier head ({min(report['missing_keys'])} would "
            "be random). Choose one fine-tuned for classification, or pass a checkpoint. An "
            "encoder takes --similar-to, and a CLIP model --prompt."
        )
    return module.float()


def _answerer(transformers: Any, request: ModelRequest, config: Any) -> ModelParts:
    if len(request.prompts) != 1:
        raise ValueError(f"{request.name} answers a question. Pass one, as --prompt.")
    processor = transformers.AutoProcessor.from_pretrained(request.name)
    processor.image_processor.do_image_splitting = False  # each tile would cost a pass

    def answer(module: Any, image: Any) -> Answer:
        return Answer(module, processor, image, request.prompts[0])

    module = _trained(transformers.AutoModelForImageTextToText, request, config)
    pixels = replace(_WHOLE_IMAGE, normalisation=make_normalisation(0, 1, IMAGENET))
    return ModelParts(module, pixels, tokenizer=processor, per_image=PerImage(answer, _FEW_QUERIES))


def _normalisation(processor: Any) -> Any:
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    return make_normalisation(mean, std, IMAGENET)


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
    resample = Image.Resampling(int(processor.resample))
    return Preprocessing(size, resize, resample, _normalisation(processor))
