"""This module holds `load_model`, which makes a model ready to be explained.

It builds the network, and adapts it to any prompts. Then it runs the network on a test image, to
find a preprocessing that the network accepts and to learn what its output means.
"""

import math
import os
import pkgutil
import re
from collections.abc import Callable, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from PIL import Image
from torch import Tensor, nn

from captum_common.arguments import Call, DType, check_dtype
from captum_common.checks import check_flag, check_integer
from captum_common.examination import DoubtfulLogitsError, OneRowOnlyError
from captum_common.model_state import put_in_eval_mode
from captum_common.normalisation import PerChannel
from captum_common.question import Question
from captum_common.score.classes import Classes, Output, Score, declared_output

from ..images import PixelRange, check_pixel_range
from ..tables import read_class_names
from ..tasks.encoders import Similarity, ZeroShotClassifier
from .checkpoints import build_with_checkpoint
from .feeding import Candidate, Feeding
from .from_user import Wrapper
from .loaded import Builder, LoadedModel, ModelParts, ModelRequest, PerImage
from .preprocessing import Preprocessing, Size, Transform

# This maps the prefix of a model's name to its builder. The builders are named as text, so that a
# library is imported only when it is asked for.
_BUILDERS = {
    "timm": "from_timm:from_timm",
    "torchvision": "from_libraries:from_torchvision",
    "hf": "from_libraries:from_transformers",
    "open_clip": "from_libraries:from_open_clip",
    "onnx": "from_user:from_onnx",
    "python": "from_user:from_python",
}

# Only these sources have models that take text.
_SOURCES_WITH_TEXT = ("open_clip", "hf", "python")

# The embeddings of CLIP models have one of these lengths.
_CLIP_EMBEDDING_SIZES = range(384, 1281, 128)

_PROMPTS_MESSAGE = (
    "Prompts (--prompt) and an open_clip: model, or an hf: model of text, go together. For a "
    "network with a tokenizer of its own, load ZeroShotClassifier(network, prompts, tokenizer)."
)


class _Origin(NamedTuple):
    """An origin says where a model comes from.

    Attributes:
        name: The model's full name, such as "torchvision:resnet50".
        source: The key of its builder, such as "torchvision".
        name_in_source: The name that the builder gets, such as "resnet50".
        network: The network or function that the user passed in place of a name, if any.
    """

    name: str
    source: str
    name_in_source: str
    network: Callable[[Tensor], Any] | None = None


class _ReadyModel(NamedTuple):
    """This record holds a network that is ready to run, and describes its input and output.

    Attributes:
        module: The network.
        preprocessing: The preprocessing that the network accepts.
        output: What the network returns, such as "logits".
        score: The `Score`, which interprets the network's output. It is a `PerImage` instead if
            the outputs mean something else for each image, as a detector's do.
        class_names: The name of each class.
    """

    module: nn.Module
    preprocessing: Preprocessing
    output: Output
    score: Score | PerImage
    class_names: tuple[str, ...]


# No gradient could pass through weights that were made in a caller's inference mode.
@torch.inference_mode(False)
def load_model(
    name: str | Callable[[Tensor], Any],
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    class_names: Sequence[str] | os.PathLike[str] | None = None,
    prompts: Sequence[str] | None = None,
    similar_to: Sequence[Image.Image] | None = None,
    transform: Transform | str | None = None,
    pixel_range: PixelRange = None,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
    size: int | tuple[int, int] | None = None,
    output: Output = "auto",
    one_at_a_time: bool = False,
    device: str | torch.device = "auto",
    dtype: DType = None,
) -> LoadedModel:
    """Load a model with its own preprocessing and class names.

    A network of your own, an ONNX file and a checkpoint do not say how their images were prepared.
    They need `transform`, or else all of `size`, `mean` and `std`.

    Args:
        name: A timm name, or a name after `timm:`, `torchvision:`, `hf:` or `open_clip:`, or a
            file after `onnx:`. `python:module:function` names a function of yours that returns a
            network. "vit-base" is google/vit-base-patch16-224, and does not need transformers.
            You may also pass a network, or a function that calls one. The network is put in eval
            mode and moved to `device`. If timm, transformers or open_clip built the network, it
            gets the same preprocessing and class names as if it were loaded by name.
        checkpoint: A file of fine-tuned weights, which may have another number of classes. Only
            tensors are read, and every key must match.
        class_names: The names in the order of the outputs, or a file with one per line or in JSON.
        prompts: The classes of a CLIP or SigLIP model, or a vision-language model's question.
        similar_to: Reference images. The network is then used as an encoder, and the model's
            outputs are an image's `Similarity` to each of them.
        transform: Your function from a PIL image to the network's input, (C, H, W). "imagenet" is
            a resize to 256, a centre crop of 224 and ImageNet's normalisation. "library" is the
            preprocessing of the pretrained model that a checkpoint was tuned from.
        pixel_range: The values that stand for black and for white, such as (0, 4095), if your
            transform takes grey images of more than 8 bits. The transform then gets those images
            with the values that their files hold, and not scaled to 8 bits.
        mean: The mean to subtract from pixels in [0, 1], in place of the model's own.
        std: The standard deviation to divide the pixels by, in place of the model's own.
        size: The input size, in place of the model's own. Images are resized to it without a crop.
        output: What the network returns, such as "logits" or "probabilities", as for `MHE`.
        one_at_a_time: Whether to run every image alone, for a network whose answers depend on the
            other images in the batch.
        device: The device to run on. "auto" chooses the best one present.
        dtype: With "bfloat16" or "float16", evaluations and commands run the model under autocast.

    Examples:
        >>> model = load_model("resnet18.a1_in1k")
        >>> images = model.preprocess(read_image(sample_photo()))
        >>> attribution = MHE(model.module).attribute(images)
    """
    chosen_device = choose_device(device)
    autocast_dtype = check_dtype(dtype)
    origin = _origin_of(name)
    _check_prompts(origin.source, has_prompts=bool(prompts), has_references=bool(similar_to))
    user_names = _check_class_names(class_names)
    feeding = Feeding(transform, _check_size(size), mean, std, check_pixel_range(pixel_range))

    request = ModelRequest(
        name=origin.name_in_source,
        prompts=prompts or (),
        wants_embeddings=bool(similar_to),
        size=feeding.input_size(),
        dtype=autocast_dtype,
        network=origin.network,
    )
    parts = _build(origin.source, request, checkpoint, chosen_device)
    _check_suits_request(origin.name, parts, request, user_names, output)
    parts = _adapt_to_request(parts, request)
    check_flag("one_at_a_time", one_at_a_time)

    candidates = feeding.candidates(origin.name, parts)
    if parts.per_image is None:
        trial = _Trial(origin.name, chosen_device, similar_to or (), user_names)
        ready = trial.run(parts, candidates, output, one_at_a_time)
    else:
        # What this model returns depends on the image, so a test image would tell nothing.
        preprocessing = candidates[0]()
        library_names = tuple(parts.class_names or ())
        ready = _ReadyModel(parts.module, preprocessing, output, parts.per_image, library_names)

    return LoadedModel(
        name=origin.name,
        module=ready.module,
        class_names=ready.class_names,
        device=chosen_device,
        output=ready.output,
        dtype=autocast_dtype,
        _preprocessing=ready.preprocessing,
        _score_or_task=ready.score,
        _keeps_to_cpu=str(device) == "cpu",
        _checkpoint=None if checkpoint is None else Path(checkpoint).name,
    )


def choose_device(name: str | torch.device) -> torch.device:
    """Return the device of this name if it works, or the best one present for "auto"."""
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.zeros(1, device=name).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(f"The device {name!r} is not available. Try 'cpu' or 'auto'.") from error


def _origin_of(model: str | Callable[[Tensor], Any]) -> _Origin:
    if isinstance(model, str):
        prefix, _, rest = model.partition(":")
        if prefix in _BUILDERS:
            return _Origin(name=model, source=prefix, name_in_source=rest)
        return _Origin(name=model, source="timm", name_in_source=model)
    if not callable(model):
        raise TypeError(
            f"load_model takes a name or a network, not a {type(model).__name__}. Pass a file "
            "of weights as checkpoint=."
        )
    name = getattr(model, "__name__", type(model).__name__)
    return _Origin(name=name, source="python", name_in_source=name, network=model)


def _check_prompts(source: str, has_prompts: bool, has_references: bool) -> None:
    """Refuse a wrong use of `prompts` or `similar_to`, before any weights are downloaded."""
    if has_prompts and source not in _SOURCES_WITH_TEXT:
        raise ValueError(_PROMPTS_MESSAGE)
    if source == "open_clip" and not has_prompts and not has_references:
        raise ValueError(_PROMPTS_MESSAGE)
    if has_prompts and has_references:
        raise ValueError("Pass prompts (--prompt) or images (--similar-to), not both.")


def _check_class_names(names: Sequence[str] | os.PathLike[str] | None) -> Sequence[str] | None:
    """Return the user's class names as strings, reading them from a file if that is given."""
    if names is None:
        return None
    if isinstance(names, str | os.PathLike):
        return read_class_names(Path(names))
    if isinstance(names, Mapping | Set):
        raise TypeError(
            "class_names must be a list in the order of the outputs. For a mapping from names to "
            "indices, pass sorted(mapping, key=mapping.get)."
        )
    return [str(name) for name in names]


def _check_size(size: int | Size | None) -> Size | None:
    if size is None:
        return None
    height, width = size if isinstance(size, Sequence) else (size, size)
    return check_integer("size", height), check_integer("size", width)


def _build(
    source: str,
    request: ModelRequest,
    checkpoint: str | os.PathLike[str] | None,
    device: torch.device,
) -> ModelParts:
    """Return the model's parts, with the network on the device and in eval mode."""
    build: Builder = pkgutil.resolve_name(f"{__package__}.{_BUILDERS[source]}")
    if checkpoint is None:
        parts = build(request)
    else:
        parts = build_with_checkpoint(build, request, Path(checkpoint))
    module = parts.module.to(device)
    put_in_eval_mode(module)
    return parts._replace(module=module)


def _check_suits_request(
    name: str,
    parts: ModelParts,
    request: ModelRequest,
    user_names: Sequence[str] | None,
    output: Output,
) -> None:
    """Refuse arguments that do not go with the kind of model that has been built."""
    if request.prompts and parts.tokenizer is None:
        raise ValueError(_PROMPTS_MESSAGE)
    has_class_names = bool(parts.class_names or user_names)
    is_output_described = has_class_names or request.wants_embeddings or output != "auto"
    if not is_output_described and _is_clip_image_tower(parts.module):
        raise ValueError(
            f"{name} is the image tower of a CLIP model, and gives embeddings. Pass --similar-to, "
            "or load it as open_clip:... with --prompt."
        )
    if parts.per_image is not None and (request.wants_embeddings or user_names):
        raise ValueError(f"{name} takes neither --similar-to nor --class-names.")


def _is_clip_image_tower(module: Any) -> bool:
    """Tell whether this is CLIP's image encoder, whose projection timm presents as a classifier."""
    config = getattr(module, "pretrained_cfg", {})
    full_name = f"{config.get('architecture')}.{config.get('tag')}"
    if not re.search("clip|pe_core", full_name):
        return False
    has_original_head = module.num_classes == config["num_classes"]
    return has_original_head and module.num_classes in _CLIP_EMBEDDING_SIZES


def _adapt_to_request(parts: ModelParts, request: ModelRequest) -> ModelParts:
    """Turn a CLIP model and its prompts into a classifier, or a timm classifier into an encoder."""
    if request.prompts and parts.per_image is None:
        classifier = ZeroShotClassifier(parts.module, request.prompts, parts.tokenizer)
        return parts._replace(module=classifier, class_names=classifier.class_names)
    # A network that the user passed in keeps its head, since they may still need it.
    can_remove_head = request.network is None and hasattr(parts.module, "reset_classifier")
    if request.wants_embeddings and can_remove_head:
        cast(Any, parts.module).reset_classifier(0)  # To timm, 0 classes means no head.
        put_in_eval_mode(parts.module)
    return parts


class _Trial(NamedTuple):
    """A trial runs a network on a test image, to learn what it takes and what it returns.

    Attributes:
        name: The model's name, for error messages.
        device: The device that holds the network.
        references: The images in `similar_to`, if any. The model then has one output for each.
        user_names: The class names that the user gave, if any.
    """

    name: str
    device: torch.device
    references: Sequence[Image.Image]
    user_names: Sequence[str] | None

    def run(
        self,
        parts: ModelParts,
        candidates: Sequence[Candidate],
        output: Output,
        one_at_a_time: bool,
    ) -> _ReadyModel:
        """Return the model with its preprocessing, its `Score` and its class names settled."""
        module = parts.module
        if one_at_a_time:
            module, output = _wrap_one_at_a_time(module, output)
        module, preprocessing = self._first_that_runs(module, candidates, output)

        default_names = parts.class_names
        if self.references:
            similarity = cast(Similarity, module)
            default_names = [
                similarity._column_name(index) for index in range(len(self.references))
            ]
        probe = preprocessing.probe().to(self.device)
        has_names = bool(self.user_names or default_names)
        module, output, score = _examine_output(module, probe, output, has_names)
        class_names = _choose_class_names(score, output, self.user_names, default_names)
        return _ReadyModel(module, preprocessing, output, score, class_names)

    def _first_that_runs(
        self, network: nn.Module, candidates: Sequence[Candidate], output: Output
    ) -> tuple[nn.Module, Preprocessing]:
        """Return the model with the first preprocessing that it accepts.

        If it accepts none, report the error of the first candidate, which is the likeliest one.
        """
        errors: list[Exception] = []
        for make_preprocessing in candidates:
            try:
                preprocessing = make_preprocessing()
                module = self._with_references(network, preprocessing)
                probe = preprocessing.probe().to(self.device)
                with Question(module, Call(probe), output=output) as question:
                    question.runner.run(probe)
                return module, preprocessing
            except (AssertionError, RuntimeError, ValueError) as error:
                errors.append(error)

        first_error = errors[0]
        if isinstance(first_error, ValueError):  # Our own checks raise these, with a remedy.
            raise first_error
        first_preprocessing = candidates[0]()
        shape = tuple(first_preprocessing.probe().shape)
        raise ValueError(
            f"{self.name} fails on an input of shape {shape} ({first_error}). Pass the size that "
            "it takes, or your own transform."
        ) from first_error

    def _with_references(self, network: nn.Module, preprocessing: Preprocessing) -> nn.Module:
        """Return the network's similarity to the references, or the network if there are none."""
        if not self.references:
            return network
        references = torch.stack([preprocessing(image) for image in self.references])
        return Similarity(network, references.to(self.device))


def _wrap_one_at_a_time(module: nn.Module, output: Output) -> tuple[nn.Module, Output]:
    """Return a module that runs each image alone, and the `output` that describes that module."""
    if callable(output):
        # Raw outputs may be impossible to join, so the user's function is applied to each first.
        return Wrapper(module, one_at_a_time=True, extract_scores=output), "probabilities"
    return Wrapper(module, one_at_a_time=True), output


def _examine_output(
    module: nn.Module, probe: Tensor, output: Output, has_class_names: bool
) -> tuple[nn.Module, Output, Score]:
    """Run the module on a test image, and return it with its kind of output and its `Score`.

    A module that fails on batches is returned in a wrapper that runs each image alone.
    """
    if output == "auto":
        output = declared_output(module)
    try:
        with Question(module, Call(probe), output=output) as question:
            columns = question.clean_columns()
            if isinstance(question.score, Classes):
                # The targets are not needed. The call is made because it raises an error if the
                # model classifies each pixel or each step of a sequence, and not the whole image.
                question.score.default_targets(columns)
    except OneRowOnlyError:
        module, output = _wrap_one_at_a_time(module, output)
        return _examine_output(module, probe, output, has_class_names)
    except DoubtfulLogitsError:
        # The output may be logits or a regressor's values. Class names show that it is logits.
        if not has_class_names:
            raise
        return _examine_output(module, probe, "logits", has_class_names)
    return module, question.interpreter.settled_output, question.score


def _choose_class_names(
    score: Score,
    output: Output,
    user_names: Sequence[str] | None,
    default_names: Sequence[str] | None,
) -> tuple[str, ...]:
    """Return the user's names, or else the default ones if they fit, or else placeholders."""
    n_classes = math.prod(score.class_shape)
    if user_names is not None:
        if len(user_names) == n_classes:
            return tuple(user_names)
        message = f"There are {len(user_names)} class names for {n_classes} classes."
        if score.is_binary:
            message += " One column stands for two: name class 0, and then its own."
        raise ValueError(message)
    if default_names is not None and len(default_names) == n_classes:
        return tuple(str(name) for name in default_names)
    word = "value" if output == "value" else "class"
    return tuple(f"{word} {index}" for index in range(n_classes))
