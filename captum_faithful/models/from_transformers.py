"""A Hugging Face model. Its configuration tells its task."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from captum_common.normalisation import Normalisation

from ..names import import_extra
from ..tasks.answer import Answer
from ..tasks.detections import Detections
from .loaded import ModelParts, ModelRequest, PerImage
from .preprocessing import gives_one_size, measured, plain

# A detector's own 800 pixels would cost a CPU seconds a query, as a language model does anyway.
_WHOLE_IMAGE = (384, 384)
_FEW_QUERIES = "mhe:n_samples=128,grid_size=5,fit=False"


def from_transformers(request: ModelRequest) -> ModelParts:
    hf, module = import_extra("transformers"), request.network
    if module is None:
        config = hf.AutoConfig.from_pretrained(request.name, **request.head("num_labels"))
        if config.model_type == "timm_wrapper":
            from .from_timm import from_timm  # timm takes seconds to import

            place = "local-dir" if Path(request.name).is_dir() else "hf-hub"
            return from_timm(replace(request, name=f"{place}:{request.name}"))
        module = _created(hf, request, config)
    else:
        _check_needs_no_text(type(module).__name__, module.config)
    config, kind, name = module.config, type(module).__name__, module.name_or_path
    if kind.endswith("ForConditionalGeneration"):
        return _answerer(module, hf.AutoProcessor.from_pretrained(name), request)
    try:
        processor = hf.AutoImageProcessor.from_pretrained(name)
        resampling = getattr(processor, "resample", None) or "bilinear"
        preprocessing = measured(partial(_processed, processor), resampling)
    except (OSError, ValueError):
        if request.network is None:
            raise
        preprocessing = None  # the network was built from a configuration
    names = [label for _, label in sorted((config.id2label or {}).items())]
    if kind.endswith("ForObjectDetection"):
        if preprocessing is not None and not gives_one_size(preprocessing.transform):
            preprocessing = preprocessing.resized(_WHOLE_IMAGE, any_shape=True)
        return ModelParts(module, preprocessing, names, per_image=PerImage(Detections))
    matches_text = request.prompts and hasattr(module, "get_text_features")
    tokenizer = hf.AutoTokenizer.from_pretrained(name) if matches_text else None
    return ModelParts(module, preprocessing, names, tokenizer)


def _created(hf: Any, request: ModelRequest, config: Any) -> Any:
    architecture, kind = "".join(config.architectures or ()), hf.AutoModelForImageClassification
    _check_needs_no_text(architecture, config)
    if architecture.endswith("ForConditionalGeneration"):
        kind = hf.AutoModelForImageTextToText
    elif architecture.endswith("ForObjectDetection"):
        kind = hf.AutoModelForObjectDetection
    elif request.features or (request.prompts and hasattr(config, "text_config")):
        kind = hf.AutoModel
    dtype = request.dtype or torch.float32
    if not request.pretrained:
        return kind.from_config(config).to(dtype)
    keyword = "dtype" if hasattr(config, "dtype") else "torch_dtype"  # it was renamed in 4.56
    module, report = kind.from_pretrained(
        request.name, output_loading_info=True, **{keyword: dtype}
    )
    if report["missing_keys"]:
        raise ValueError(
            f"{request.name} has no trained classifier head ({min(report['missing_keys'])} would "
            "be random). Choose one fine-tuned for classification, or pass a checkpoint. An "
            "encoder takes --similar-to, and a CLIP model --prompt."
        )
    return module


def _check_needs_no_text(architecture: str, config: Any) -> None:
    if architecture.endswith("ForObjectDetection") and hasattr(config, "text_config"):
        raise ValueError(
            f"{architecture} needs text with each image. In Python, explain Detections(lambda x: "
            "model(pixel_values=x, input_ids=ids.repeat(len(x), 1)), image)."
        )


def _answerer(module: Any, processor: Any, request: ModelRequest) -> ModelParts:
    if len(request.prompts) != 1:
        raise ValueError(f"{request.name} answers a question. Pass one, as --prompt.")
    processor.image_processor.do_image_splitting = False  # each tile would cost a pass

    def answer(module: Any, image: Any) -> Answer:
        return Answer(module, processor, image, request.prompts[0])

    pixels = plain(normalisation=Normalisation((0.0,), (1.0,))).resized(_WHOLE_IMAGE, True)
    return ModelParts(module, pixels, tokenizer=processor, per_image=PerImage(answer, _FEW_QUERIES))


def _processed(processor: Any, image: Image.Image) -> Tensor:
    pixels = processor(image, return_tensors="pt")["pixel_values"][0]
    if pixels.ndim != 3:
        raise TypeError(
            "This model takes a list of patches or tiles, and no whole image. Choose its variant "
            "of a fixed resolution, or wrap it and load that as python:module:function."
        )
    return pixels.float()
