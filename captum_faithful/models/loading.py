"""`load_model`: a model by name, ready to be explained."""

import math
import os
import pkgutil
import re
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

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
from ..tasks.encoders import Similarity, ZeroShotClassifier
from .checkpoints import (
    changed_channel_count,
    changed_class_count,
    load_weights,
    read_checkpoint,
    training_options,
    weights_for,
)
from .feeding import Feeding
from .from_python import Wrapper, owner_of_weights
from .loaded import LoadedModel, ModelParts, ModelRequest, read_class_names
from .preprocessing import Preprocessing, Transform

# By the prefix of a model's name. Each library is imported only when it is asked for.
SOURCES = {
    "timm": "from_timm",
    "torchvision": "from_torchvision",
    "hf": "from_transformers",
    "open_clip": "from_open_clip",
    "onnx": "from_onnx",
    "python": "from_python",
}
_PROMPTS = (
    "Prompts (--prompt) and an open_clip: model, or an hf: model of text, go together. For a "
    "network with a tokenizer of its own, load ZeroShotClassifier(network, prompts, tokenizer)."
)


@torch.inference_mode(False)  # or no gradient could pass through the weights that are made here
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
        name: A timm name; or one after `timm:`, `torchvision:`, `hf:` or `open_clip:`; a file
            after `onnx:`; or `python:module:function` for a function of yours that returns a
            network. "vit-base" is google/vit-base-patch16-224, without the need for transformers.
            A network, or a function that calls one, is also taken, and is put in eval mode and
            moved to `device`. One from timm, transformers or open_clip gets what it would by name.
        checkpoint: Fine-tuned weights, which may have another number of classes. Only tensors
            are read, and every key must match.
        class_names: The names in the order of the outputs, or a file with one per line or in JSON.
        prompts: The classes of a CLIP or SigLIP model, or a vision-language model's question.
        similar_to: Images that make the network an encoder, and its output their `Similarity`.
        transform: Your function from a PIL image to the network's input, (C, H, W). "imagenet" is
            a resize to 256, a centre crop of 224 and ImageNet's normalisation. "library" is the
            preprocessing of the pretrained model that a checkpoint was tuned from.
        pixel_range: The values for black and white, if your transform takes grey images of more
            than 8 bits. It then gets them as they are in their files.
        mean: With `std`, replaces the model's normalisation.
        std: See `mean`.
        size: Replaces the model's input size; images are then resized to it without a crop.
        output: What the network returns, as for `MHE`.
        one_at_a_time: Run every image alone, for a network whose answers depend on the batch.
        device: "auto" is the best one present.
        dtype: With "bfloat16" or "float16", evaluations and commands run it under autocast.

    Examples:
        >>> model = load_model("resnet18.a1_in1k")
        >>> images = model.preprocess(read_image(sample_photo()))
        >>> attribution = MHE(model.module).attribute(images)
    """
    place, lower = choose_device(device), check_dtype(dtype)
    network = None if isinstance(name, str) else name
    if network is not None and not callable(network):
        raise TypeError(
            f"load_model takes a name or a network, not a {type(network).__name__}. Pass a file "
            "of weights as checkpoint=."
        )
    name = name if isinstance(name, str) else getattr(name, "__name__", type(name).__name__)
    source, _, rest = name.partition(":")
    if network is not None or source not in SOURCES:
        source, rest = "timm" if network is None else "python", name
    build = pkgutil.resolve_name(f"{__package__}.{SOURCES[source]}:{SOURCES[source]}")
    if (prompts and source not in ("open_clip", "hf", "python")) or (
        source == "open_clip" and not (prompts or similar_to)
    ):
        raise ValueError(_PROMPTS)
    if prompts and similar_to:
        raise ValueError("Pass prompts (--prompt) or images (--similar-to), not both.")
    if isinstance(class_names, str | os.PathLike):
        class_names = read_class_names(Path(class_names))
    elif class_names is not None:
        class_names = _listed(class_names)
    if size is not None:
        height, width = size if isinstance(size, Sequence) else (size, size)
        size = check_integer("size", height), check_integer("size", width)

    feeding = Feeding(transform, size, mean, std, check_pixel_range(pixel_range))
    request = ModelRequest(
        rest,
        prompts=prompts or (),
        features=bool(similar_to),
        size=feeding.input_size(),
        dtype=lower,
        network=network,
    )
    parts = _build(build, request, checkpoint)
    module = parts.module.to(place)
    own_names = parts.class_names
    put_in_eval_mode(module)
    if prompts and parts.tokenizer is None:
        raise ValueError(_PROMPTS)
    if not (similar_to or own_names or class_names) and output == "auto" and _is_a_tower(module):
        raise ValueError(
            f"{name} is the image tower of a CLIP model, and gives embeddings. Pass --similar-to, "
            "or load it as open_clip:... with --prompt."
        )
    if parts.per_image is not None and (similar_to or class_names):
        raise ValueError(f"{name} takes neither --similar-to nor --class-names.")
    if prompts and parts.per_image is None:
        module = ZeroShotClassifier(module, prompts, parts.tokenizer)
        own_names = module.class_names
    if similar_to and network is None and hasattr(module, "reset_classifier"):  # timm's
        cast(Any, module).reset_classifier(0)
        put_in_eval_mode(module)
    check_flag("one_at_a_time", one_at_a_time)

    candidates = feeding.candidates(name, parts)
    loaded = partial(
        LoadedModel,
        name=name,
        device=place,
        dtype=lower,
        _keeps_to_cpu=str(device) == "cpu",
        _checkpoint=None if checkpoint is None else Path(checkpoint).name,
    )
    if parts.per_image is not None:
        return loaded(
            module=module,
            class_names=tuple(own_names or ()),
            output=output,
            _preprocessing=candidates[0](),
            _tried=parts.per_image,
        )
    if one_at_a_time:
        module, output = _row_by_row(module, output)

    def tried_with(preprocessing: Preprocessing) -> nn.Module:
        whole = module
        if similar_to:
            references = torch.stack([preprocessing(image) for image in similar_to])
            whole = Similarity(module, references.to(place))
        probe = preprocessing.probe().to(place)
        with Question(whole, Call(probe), output=output) as question:
            question.runner.run(probe)
        return whole

    module, preprocessing = _first_that_runs(tried_with, candidates, name)
    if similar_to:
        own_names = [cast(Similarity, module)._name(column) for column in range(len(similar_to))]
    probe = preprocessing.probe().to(place)
    module, output, score = _examined(module, probe, output, class_names or own_names)
    names = _names_of_columns(score, output, class_names, own_names)
    return loaded(
        module=module, class_names=names, output=output, _preprocessing=preprocessing, _tried=score
    )


def choose_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.zeros(1, device=name).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(f"The device {name!r} is not available. Try 'cpu' or 'auto'.") from error


def _build(
    build: Callable[[ModelRequest], ModelParts],
    request: ModelRequest,
    checkpoint: str | os.PathLike[str] | None,
) -> ModelParts:
    if checkpoint is None:
        return build(request)
    content = read_checkpoint(Path(checkpoint))
    request = replace(request, pretrained=False, training=training_options(content))
    parts = build(request)
    network = owner_of_weights(parts.module)
    weights = weights_for(network, content)
    n_classes = changed_class_count(weights, network)
    n_channels = changed_channel_count(weights, network)
    if n_classes or n_channels:
        parts = build(replace(request, n_classes=n_classes, n_channels=n_channels))
    load_weights(owner_of_weights(parts.module), weights)
    # timm's train.py saves its preprocessing with the weights.
    is_described = bool(request.training) and hasattr(network, "pretrained_cfg")
    return parts._replace(is_retrained=not is_described)


def _listed(names: Any) -> list[str]:
    """Return the names as a list. A dict or a set has no order that anybody chose."""
    if isinstance(names, Mapping | Set):
        raise TypeError(
            "class_names must be a list in the order of the outputs. For a mapping from names to "
            "indices, pass sorted(mapping, key=mapping.get)."
        )
    return [str(name) for name in names]


def _is_a_tower(module: Any) -> bool:
    """timm gives CLIP's projection the place of a classifier's head."""
    own = getattr(module, "pretrained_cfg", {})
    named = re.search("clip|pe_core", f"{own.get('architecture')}.{own.get('tag')}")
    return bool(named) and module.num_classes == own["num_classes"] in range(384, 1281, 128)


def _first_that_runs(
    tried_with: Callable[[Preprocessing], nn.Module],
    candidates: Sequence[Callable[[], Preprocessing]],
    name: str,
) -> tuple[nn.Module, Preprocessing]:
    """Only a pass can tell that a network takes grey images. If none runs, blame the first."""
    errors: list[Exception] = []
    for make in candidates:
        try:
            preprocessing = make()
            return tried_with(preprocessing), preprocessing
        except (AssertionError, RuntimeError, ValueError) as error:
            errors.append(error)
    if isinstance(errors[0], ValueError):
        raise errors[0]
    shape = tuple(candidates[0]().probe().shape)
    raise ValueError(
        f"{name} fails on an input of shape {shape} ({errors[0]}). Pass the size that it takes, "
        "or your own transform."
    ) from errors[0]


def _row_by_row(module: nn.Module, output: Output) -> tuple[nn.Module, Output]:
    if callable(output):
        return Wrapper(module, one_at_a_time=True, pick=output), "probabilities"
    return Wrapper(module, one_at_a_time=True), output


def _examined(
    module: nn.Module, probe: Tensor, output: Output, names: Sequence[str] | None
) -> tuple[nn.Module, Output, Score]:
    """Return the module as it can be run, what its output is, and the score that reads it."""
    if output == "auto":
        output = declared_output(module)
    try:
        with Question(module, Call(probe), output=output) as question:
            clean = question.clean_columns()
            if isinstance(question.score, Classes):  # it refuses a map or a sequence of scores
                question.score.default_targets(clean)
    except OneRowOnlyError:
        module, output = _row_by_row(module, output)
        return _examined(module, probe, output, names)
    except DoubtfulLogitsError:
        if not names:
            raise
        return _examined(module, probe, "logits", names)
    return module, question.interpreter.settled_output, question.score


def _names_of_columns(
    score: Score, output: Output, given: Sequence[str] | None, library: Sequence[str] | None
) -> tuple[str, ...]:
    n_classes = math.prod(score.class_shape)
    if given is not None and len(given) != n_classes:
        message = f"There are {len(given)} class names for {n_classes} classes."
        if score.is_binary:
            message += " One column stands for two: name class 0, and then its own."
        raise ValueError(message)
    names = library if given is None else given
    if names is not None and len(names) == n_classes:
        return tuple(map(str, names))
    word = "value" if output == "value" else "class"
    return tuple(f"{word} {index}" for index in range(n_classes))
