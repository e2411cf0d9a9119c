"""`load_model`: a model by name, ready to be explained."""

import math
import os
import pkgutil
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import torch
from PIL import Image
from torch import Tensor, nn

from captum_common.checks import check_integer
from captum_common.forward import Forward
from captum_common.model_state import half_precision_of
from captum_common.normalisation import PerChannel, make_normalisation
from captum_common.precision import DType, autocast, check_dtype
from captum_common.readings import Reading
from captum_common.scores import Output, Score, declared_output

from ..tasks.similarity import Similarity
from ..tasks.zero_shot import ZeroShotClassifier
from .checkpoints import (
    changed_class_count,
    load_weights,
    read_checkpoint,
    training_options,
    weights_for,
)
from .class_names import read_class_names
from .parts import ModelParts, ModelRequest, PerImage
from .preprocessing import Preprocessing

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


@dataclass(frozen=True, repr=False)
class LoadedModel:
    """What `load_model` returns.

    Attributes:
        name: As it was asked for.
        module: The network, in eval mode, to hand to an explainer.
        class_names: One per class; numbers, if the model brings none.
        device: Where the network is.
        output: What the network returns, for an explainer's `output`.
        dtype: That of autocast, for an explainer's `dtype`; or None.
    """

    name: str
    module: nn.Module
    class_names: tuple[str, ...]
    device: torch.device
    output: Output
    _preprocessing: Preprocessing
    _tried: Score | PerImage
    dtype: torch.dtype | None = None
    _keeps_to_cpu: bool = False  # also on a cluster that has GPUs

    @property
    def _score(self) -> Score:
        if isinstance(self._tried, PerImage):
            raise ValueError(
                f"What {self.name} returns differs from image to image. Use the command 'explain', "
                "or give its .module to Detections or Answer."
            )
        return self._tried

    @property
    def size(self) -> tuple[int, int]:
        """Of the network's input, (H, W)."""
        return self._preprocessing.size

    @property
    def mean(self) -> tuple[float, ...]:
        """What is subtracted from pixels in [0, 1], per channel."""
        return self._preprocessing.normalisation.mean

    @property
    def std(self) -> tuple[float, ...]:
        """What they are then divided by."""
        return self._preprocessing.normalisation.std

    def preprocess(self, *images: Image.Image) -> Tensor:
        """The images as a batch for the network: resized, cropped, normalised, on its device."""
        return torch.stack([self._preprocessing(image) for image in images]).to(self.device)

    def pixels(self, image: Image.Image) -> Tensor:
        """The part of the image that the network sees, (C, H, W) in [0, 1], for drawing."""
        return self._preprocessing.pixels(image)

    def _for_image(self, image: Image.Image) -> "LoadedModel":
        """The model as a fixed row of columns, which for a detector are this image's objects."""
        if not isinstance(self._tried, PerImage):
            return self
        sized = replace(self, _preprocessing=self._preprocessing.fitted_to(image))
        task: Any = self._tried.make_task(self.module, x := sized.preprocess(image))
        score = _try_out(task, x, "auto")
        names = tuple(map(task._name, range(math.prod(score.class_shape))))
        return replace(sized, module=task, class_names=names, output="auto", _tried=score)

    def _read(self, image: Tensor) -> Reading:
        """Of every class, (classes,), for a batch of one."""
        with Forward(self.module, image, output=self._score) as forward:
            return forward.read_every_class().at(0)

    @contextmanager
    def _plain_scores(self) -> Iterator[None]:
        """For others' code, which takes neither a Hugging Face output nor one column for two
        classes, and knows nothing of `dtype`."""

        def as_tensor(_: nn.Module, arguments: Any, raw: Any) -> Tensor:
            return self._score.columns(raw, len(arguments[0]))

        lower = autocast(self.device, self.dtype or half_precision_of([self.module]))
        with self.module.register_forward_hook(as_tensor), lower:
            yield

    def __repr__(self) -> str:
        return f"LoadedModel({self.name!r}, {len(self.class_names)} classes, on {self.device})"


def load_model(
    name: str | nn.Module,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    class_names: Sequence[str] | os.PathLike[str] | None = None,
    prompts: Sequence[str] | None = None,
    similar_to: Sequence[Image.Image] | None = None,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
    size: int | tuple[int, int] | None = None,
    output: Output = "auto",
    device: str | torch.device = "auto",
    dtype: DType = None,
) -> LoadedModel:
    """Load a model with its own preprocessing and class names.

    Args:
        name: A timm name; or one after `timm:`, `torchvision:`, `hf:` or `open_clip:`; a file
            after `onnx:`; or `python:module:function` for a function of yours that returns a
            network. "vit-base" is google/vit-base-patch16-224, without the need for transformers.
            A network itself is also taken, and is put in eval mode and moved to `device`. One from
            timm, transformers or open_clip gets what it would get by name.
        checkpoint: Fine-tuned weights, which may have another number of classes. Only tensors
            are read, and every key must match.
        class_names: The names, or a file with one per line or in JSON.
        prompts: The classes of a CLIP or SigLIP model, or a vision-language model's question.
        similar_to: Images that make the network an encoder, and its output their `Similarity`.
        mean: With `std`, replaces the model's normalisation.
        std: See `mean`.
        size: Replaces the model's input size; images are then resized to it without a crop.
        output: What the network returns, as for `MHE`.
        device: "auto" is the best one present.
        dtype: With "bfloat16" or "float16", evaluations and commands run it under autocast.

    Examples:
        >>> model = load_model("resnet18.a1_in1k")
        >>> images = model.preprocess(read_image(sample_photo()))
        >>> attribution = MHE(model.module).attribute(images)
    """
    place, lower = choose_device(device), check_dtype(dtype)
    network = name if isinstance(name, nn.Module) else None
    name = name if isinstance(name, str) else type(name).__name__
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
    if size is not None:
        height, width = size if isinstance(size, Sequence) else (size, size)
        size = check_integer("size", height), check_integer("size", width)

    wishes = {"prompts": prompts or (), "features": bool(similar_to), "size": size}
    request = ModelRequest(rest, network=network, **cast(Any, wishes))
    module, preprocessing, own_names, tokenizer, per_image = _build(build, request, checkpoint)
    module, preprocessing = module.eval().to(place), _overridden(preprocessing, mean, std, size)
    if prompts and tokenizer is None:
        raise ValueError(_PROMPTS)
    if not (similar_to or own_names or class_names) and output == "auto" and _is_a_tower(module):
        raise ValueError(
            f"{name} is the image tower of a CLIP model, and gives embeddings. Pass --similar-to, "
            "or load it as open_clip:... with --prompt."
        )
    if per_image is not None:
        if similar_to or class_names:
            raise ValueError(f"{name} takes neither --similar-to nor --class-names.")
        return LoadedModel(
            name, module, (*(own_names or ()),), place, output, preprocessing, per_image, lower
        )
    if prompts:
        module, own_names = ZeroShotClassifier(module, prompts, tokenizer), prompts
        if len(prompts) == 1:
            own_names = [f"not {prompts[0]}", prompts[0]]
    if similar_to:
        if network is None and hasattr(module, "reset_classifier"):  # timm's
            cast(Any, module).reset_classifier(0)
        references = torch.stack([preprocessing(image) for image in similar_to])
        module = Similarity(module.eval(), references.to(place))
        own_names = [module._name(column) for column in range(len(references))]
    if output == "auto" and declared_output(module) != "logits":
        output = declared_output(module)

    score = _try_out(module, preprocessing.blank(place), output)
    n_classes = math.prod(score.class_shape)
    if class_names is not None and len(class_names) != n_classes:
        raise ValueError(f"There are {len(class_names)} class names for {n_classes} classes.")
    names = class_names or own_names
    if names is None or len(names) != n_classes:
        names = [
            f"{'value' if output == 'value' else 'class'} {index}" for index in range(n_classes)
        ]
    known = place, output, preprocessing, score, lower, str(device) == "cpu"
    return LoadedModel(name, module, tuple(names), *known)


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
    weights = weights_for(parts.module, content)
    if n_classes := changed_class_count(weights, parts.module):
        parts = build(replace(request, n_classes=n_classes))
    load_weights(parts.module, weights)
    return parts


def _is_a_tower(module: Any) -> bool:
    """timm gives CLIP's projection the place of a classifier's head."""
    own = getattr(module, "pretrained_cfg", {})
    named = re.search("clip|pe_core", f"{own.get('architecture')}.{own.get('tag')}")
    return bool(named) and module.num_classes == own["num_classes"] in range(384, 1281, 128)


def _overridden(
    own: Preprocessing,
    mean: PerChannel | None,
    std: PerChannel | None,
    size: tuple[int, int] | None,
) -> Preprocessing:
    normalisation = make_normalisation(mean, std, own.normalisation)
    for given, values in zip((mean, std), normalisation, strict=True):
        if given is not None and len(values) not in (1, own.n_channels):
            raise ValueError(f"mean and std need 1 or {own.n_channels} values, not {len(values)}.")
    if mean is not None and max(normalisation.mean) > 1:
        raise ValueError("mean and std are for pixels from 0 to 1. Divide yours by 255.")
    own = own if normalisation == own.normalisation else own.renormalised(normalisation)
    return own if size is None else own.resized(size)


def _try_out(module: nn.Module, blank: Tensor, output: Output) -> Score:
    """One pass also shows, before any real work, that the model takes this input."""
    try:
        with warnings.catch_warnings(), Forward(module, blank, output=output) as forward:
            # Whether the scores only look like another kind is for real images to say.
            warnings.filterwarnings(
                "ignore", message="The model's (outputs all|output looks|one col)"
            )
            forward.clean_columns()
        return forward.score
    except (AssertionError, RuntimeError) as error:
        raise ValueError(
            f"{type(module).__name__} fails on an input of shape {tuple(blank.shape)} ({error}). "
            "Pass the size that it takes."
        ) from error
