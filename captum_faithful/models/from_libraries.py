"""This module builds and describes the models of torchvision, open_clip and transformers.

The last two libraries are optional, so each is imported only when one of its models is loaded.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torchvision
from PIL import Image
from torch import Tensor, nn

from captum_common.normalisation import Normalisation

from ..names import import_extra
from ..tasks.answer import Answer
from ..tasks.detections import Detections
from ..tasks.encoders import default_tokenizer
from .loaded import ModelParts, ModelRequest, PerImage
from .preprocessing import Preprocessing, gives_one_size, measure_transform, plain

# In transformers, the end of a class's name tells the model's task.
_DETECTOR_SUFFIX = "ForObjectDetection"
_VISION_LANGUAGE_SUFFIX = "ForConditionalGeneration"

# For a model that takes any shape, an image is resized to about as many pixels as this size has. A
# detector's usual 800 pixels a side would cost a CPU seconds for each pass.
_WHOLE_IMAGE_SIZE = (384, 384)

# A vision-language model takes seconds a pass at any size, so it is explained with few passes.
_VISION_LANGUAGE_METHOD = "mhe:n_samples=128,grid_size=5,fit=False"


def from_torchvision(request: ModelRequest) -> ModelParts:
    """Return a torchvision classifier with the preprocessing and classes of its default weights."""
    name = request.name
    # Passing the top module leaves out the detectors and segmenters, which are in submodules.
    if name not in torchvision.models.list_models(torchvision.models):
        raise ValueError(f"torchvision has no classifier {name!r}. See its list_models().")
    has_checkpoint = not request.pretrained
    if name in ("googlenet", "inception_v3") and has_checkpoint:
        raise ValueError(
            f"A checkpoint does not tell whether {name} had transform_input. Build the network as "
            "you trained it, in a function, and name that as python:MODULE:FUNCTION."
        )
    weights = torchvision.models.get_model_weights(name).DEFAULT
    network = torchvision.models.get_model(
        name,
        weights=weights if request.pretrained else None,
        **request.n_classes_option("num_classes"),
    )
    transform = weights.transforms()
    preprocessing = measure_transform(transform, transform.interpolation.name)
    return ModelParts(network, preprocessing, weights.meta["categories"])


def from_open_clip(request: ModelRequest) -> ModelParts:
    """Return an open_clip model with its preprocessing and its tokenizer.

    The name is an architecture with the tag of its weights, as in "ViT-B-32/laion2b_s34b_b79k", or
    an architecture alone for its first weights, or a location such as "hf-hub:...".
    """
    open_clip = import_extra("open_clip")
    if request.network is None:
        network, tokenizer = _create_open_clip(request)
    else:
        network = request.network
        # open_clip finds a tokenizer by the model's name, which a network does not record.
        tokenizer = default_tokenizer(network)
    config = open_clip.transform.PreprocessCfg(**open_clip.get_model_preprocess_cfg(network))
    transform = open_clip.transform.image_transform_v2(config, is_train=False)
    preprocessing = measure_transform(transform, config.interpolation)
    return ModelParts(network, preprocessing, tokenizer=tokenizer)


def from_transformers(request: ModelRequest) -> ModelParts:
    """Return a Hugging Face classifier, encoder, detector or vision-language model."""
    transformers = import_extra("transformers")
    if request.network is None:
        options = request.n_classes_option("num_labels")
        config = transformers.AutoConfig.from_pretrained(request.name, **options)
        if config.model_type == "timm_wrapper":
            return _from_timm_repository(request)
        network = _create_transformers_network(request, config)
    else:
        network = request.network
        _check_needs_no_text(type(network).__name__, network.config)

    architecture = type(network).__name__
    if architecture.endswith(_VISION_LANGUAGE_SUFFIX):
        return _vision_language_parts(network, request)

    preprocessing = _processor_preprocessing(network, request)
    name_by_index = network.config.id2label or {}
    class_names = [name_by_index[index] for index in sorted(name_by_index)]
    if architecture.endswith(_DETECTOR_SUFFIX):
        if preprocessing is not None and not gives_one_size(preprocessing.transform):
            preprocessing = preprocessing.resized(_WHOLE_IMAGE_SIZE, any_shape=True)
        return ModelParts(network, preprocessing, class_names, per_image=PerImage(Detections))

    tokenizer = None
    if request.prompts and hasattr(network, "get_text_features"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(network.name_or_path)
    return ModelParts(network, preprocessing, class_names, tokenizer)


def _create_open_clip(request: ModelRequest) -> tuple[nn.Module, Any]:
    """Return the network of this name, and its tokenizer."""
    open_clip = import_extra("open_clip")
    name = request.name
    tag = None
    needs_quick_gelu = False
    is_location = ":" in name
    if not is_location:
        name, _, requested_tag = name.partition("/")
        if name not in open_clip.list_models():
            raise ValueError(f"open_clip has no model {name!r}. See open_clip.list_pretrained().")
        tag = requested_tag or next(iter(open_clip.list_pretrained_tags_by_model(name)), None)
        # open_clip only warns when weights trained with QuickGELU go into a network without it.
        # The tag says which it is, but only if its weights are loaded, or if the user has named it
        # as the origin of their checkpoint.
        tag_describes_weights = request.pretrained or bool(requested_tag)
        if tag and tag_describes_weights:
            needs_quick_gelu = open_clip.get_pretrained_cfg(name, tag).get("quick_gelu", False)
    try:
        network = open_clip.create_model(
            name,
            tag,
            force_quick_gelu=needs_quick_gelu,
            load_weights=request.pretrained,
            require_pretrained=request.pretrained,
        )
    except RuntimeError as error:
        raise ValueError(f"{error} Name weights that exist, or pass a checkpoint.") from error
    return network, open_clip.get_tokenizer(name)


def _from_timm_repository(request: ModelRequest) -> ModelParts:
    """Load a Hugging Face repository or folder that holds a timm model, with timm itself."""
    from .from_timm import from_timm  # timm takes seconds to import.

    scheme = "local-dir" if Path(request.name).is_dir() else "hf-hub"
    return from_timm(replace(request, name=f"{scheme}:{request.name}"))


def _create_transformers_network(request: ModelRequest, config: Any) -> Any:
    # This list of class names nearly always holds one. Only the ending of the name is used.
    architecture = "".join(config.architectures or ())
    _check_needs_no_text(architecture, config)
    auto_class = _auto_class(architecture, request, config)
    dtype = request.dtype or torch.float32
    if not request.pretrained:
        return auto_class.from_config(config).to(dtype)

    # Before version 4.56, transformers calls this option torch_dtype.
    dtype_keyword = "dtype" if hasattr(config, "dtype") else "torch_dtype"
    network, report = auto_class.from_pretrained(
        request.name, output_loading_info=True, **{dtype_keyword: dtype}
    )
    if report["missing_keys"]:
        raise ValueError(
            f"{request.name} has no trained classifier head ({min(report['missing_keys'])} would "
            "be random). Choose one fine-tuned for classification, or pass a checkpoint. An "
            "encoder takes --similar-to, and a CLIP model --prompt."
        )
    return network


def _auto_class(architecture: str, request: ModelRequest, config: Any) -> Any:
    """Return the class of transformers that loads this model for its task."""
    transformers = import_extra("transformers")
    if architecture.endswith(_VISION_LANGUAGE_SUFFIX):
        return transformers.AutoModelForImageTextToText
    if architecture.endswith(_DETECTOR_SUFFIX):
        return transformers.AutoModelForObjectDetection
    is_zero_shot = bool(request.prompts) and hasattr(config, "text_config")
    if request.wants_embeddings or is_zero_shot:
        return transformers.AutoModel
    return transformers.AutoModelForImageClassification


def _check_needs_no_text(architecture: str, config: Any) -> None:
    """Refuse a detector that has to be told in words what to look for."""
    if architecture.endswith(_DETECTOR_SUFFIX) and hasattr(config, "text_config"):
        raise ValueError(
            f"{architecture} needs text with each image. In Python, explain Detections(lambda x: "
            "model(pixel_values=x, input_ids=ids.repeat(len(x), 1)), image)."
        )


def _processor_preprocessing(network: Any, request: ModelRequest) -> Preprocessing | None:
    """Return the preprocessing of the image processor that was saved with the network."""
    transformers = import_extra("transformers")
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(network.name_or_path)
        interpolation = getattr(processor, "resample", None) or "bilinear"
        return measure_transform(partial(_run_processor, processor), interpolation)
    except (OSError, ValueError):
        if request.network is None:
            raise
        return None  # A user may have built the network from a configuration, with no processor.


def _run_processor(processor: Any, image: Image.Image) -> Tensor:
    inputs = processor(image, return_tensors="pt")["pixel_values"][0]
    if inputs.ndim != 3:
        raise TypeError(
            "This model takes a list of patches or tiles, and no whole image. Choose its variant "
            "of a fixed resolution, or wrap it and load that as python:module:function."
        )
    return inputs.float()


def _vision_language_parts(network: Any, request: ModelRequest) -> ModelParts:
    """Describe a model that answers a question about an image."""
    transformers = import_extra("transformers")
    processor = transformers.AutoProcessor.from_pretrained(network.name_or_path)
    if len(request.prompts) != 1:
        raise ValueError(f"{request.name} answers a question. Pass one, as --prompt.")
    (question,) = request.prompts
    processor.image_processor.do_image_splitting = False  # Each tile would cost another pass.

    def make_answer(module: nn.Module, image: Tensor) -> Answer:
        return Answer(module, processor, image, question)

    # `Answer` runs the processor itself, so it takes pixels in [0, 1].
    unnormalised = plain(normalisation=Normalisation(mean=(0.0,), std=(1.0,)))
    return ModelParts(
        module=network,
        preprocessing=unnormalised.resized(_WHOLE_IMAGE_SIZE, any_shape=True),
        tokenizer=processor,
        per_image=PerImage(make_answer, _VISION_LANGUAGE_METHOD),
    )
