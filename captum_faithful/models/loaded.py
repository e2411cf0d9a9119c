"""This module defines `LoadedModel`, and the records that pass between the steps of loading one.

A "builder" makes the networks of one source, such as timm or an ONNX file. It takes a
`ModelRequest` and returns `ModelParts`, which `load_model` completes to a `LoadedModel`.
"""

import difflib
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn

from captum_common.arguments import Call, autocast
from captum_common.model_state import half_precision_of
from captum_common.question import Question
from captum_common.score.classes import Output, Score
from captum_common.score.readings import Reading

from .preprocessing import Preprocessing, Size

# The error for an unknown class offers this many classes with similar names.
_MOST_SUGGESTIONS = 5


@dataclass(frozen=True)
class ModelRequest:
    """A request tells a builder which network to make.

    Attributes:
        name: The model's name, without a prefix such as "timm:".
        pretrained: Whether to fetch the weights, which is needless if a checkpoint replaces them.
        n_classes: The checkpoint's number of classes, if it differs from the architecture's.
        n_channels: The checkpoint's number of input channels, if it differs likewise.
        prompts: The classes of a CLIP model, or the question for a vision-language model.
        wants_embeddings: Whether the network should return embeddings in place of class scores.
        size: The input size that the user gave, or that their transform produces.
        dtype: The lower precision that the user asked for, if any.
        training_options: The options that timm's training script saved in the checkpoint.
        network: The network, if the user has built it. Then the builder only describes it.
    """

    name: str
    pretrained: bool = True
    n_classes: int | None = None
    n_channels: int | None = None
    prompts: Sequence[str] = ()
    wants_embeddings: bool = False
    size: Size | None = None
    dtype: torch.dtype | None = None
    training_options: Mapping[str, Any] = field(default_factory=dict)
    network: Any = None

    def n_classes_option(self, keyword: str) -> dict[str, Any]:
        """Return `n_classes` as an option under a library's keyword, or no option if it is None."""
        return {} if self.n_classes is None else {keyword: self.n_classes}


class PerImage(NamedTuple):
    """This record describes a model whose outputs mean something else for each image.

    A detector is an example: its outputs are the objects that it finds in the image.

    Attributes:
        make_task: A function of the network and one image. It returns a module with one output
            for each thing that can be explained in that image.
        default_method: The method that the command `explain` uses, if not its usual one.
    """

    make_task: Callable[[nn.Module, Tensor], nn.Module]
    default_method: str | None = None


class ModelParts(NamedTuple):
    """The parts of a model are its network, and all that its source tells about the network.

    Attributes:
        module: The network.
        preprocessing: The preprocessing of the network's library, if there is one.
        class_names: The names of the outputs, if they are known.
        tokenizer: The tokenizer of a model that takes text.
        per_image: How to explain a model whose outputs depend on the image, if this is one.
        is_retrained: Whether the user has trained it further. Then only they know whether the
            library's preprocessing still applies.
        size: The input size, if the network takes no other.
    """

    module: nn.Module
    preprocessing: Preprocessing | None
    class_names: Sequence[str] | None = None
    tokenizer: Any = None
    per_image: PerImage | None = None
    is_retrained: bool = False
    size: Size | None = None


Builder = Callable[[ModelRequest], ModelParts]


@dataclass(frozen=True, repr=False)
class LoadedModel:
    """A loaded model is a network with its preprocessing and class names. `load_model` returns one.

    Attributes:
        name: The name that it was loaded by.
        module: The network, in eval mode, to hand to an explainer.
        class_names: The name of each class. They are "class 0" and so on if the model has none.
        device: The device that holds the network.
        output: What the network returns, to pass as an explainer's `output`.
        dtype: The precision for autocast, or None, to pass as an explainer's `dtype`.
    """

    name: str
    module: nn.Module
    class_names: tuple[str, ...]
    device: torch.device
    output: Output
    _preprocessing: Preprocessing
    # A `Score` interprets the raw outputs, and is settled by a trial run. If the classes depend on
    # the image, as a detector's do, this is a `PerImage` instead, which `_for_image` resolves.
    _score_or_task: Score | PerImage
    dtype: torch.dtype | None = None
    # The user asked for the CPU, so workers on a cluster must not move the model to their GPUs.
    _keeps_to_cpu: bool = False
    # This is the name of the checkpoint's file, without its folder.
    _checkpoint: str | None = None

    @property
    def size(self) -> tuple[int, int]:
        """Return the height and width of the network's input."""
        return self._preprocessing.size

    @property
    def mean(self) -> tuple[float, ...]:
        """Return the value for each channel that is subtracted from pixels in [0, 1]."""
        return self._preprocessing.normalisation.mean

    @property
    def std(self) -> tuple[float, ...]:
        """Return the value for each channel that the pixels are divided by, after the mean."""
        return self._preprocessing.normalisation.std

    def preprocess(self, *images: Image.Image) -> Tensor:
        """Return the images as the network takes them, in one batch on its device."""
        return torch.stack([self._preprocessing(image) for image in images]).to(self.device)

    def pixels(self, image: Image.Image) -> Tensor:
        """Return the part of the image that the network sees, (C, H, W) in [0, 1], for drawing."""
        return self._preprocessing.pixels(image)

    def __repr__(self) -> str:
        return f"LoadedModel({self.name!r}, {len(self.class_names)} classes, on {self.device})"

    @property
    def _title(self) -> str:
        """Return what figures and reports call the model."""
        return f"{self.name} ({self._checkpoint})" if self._checkpoint else self.name

    @property
    def _score(self) -> Score:
        """Return the score that reads the outputs, or raise an error if there is no single one."""
        if isinstance(self._score_or_task, PerImage):
            raise ValueError(
                f"What {self.name} returns differs from image to image. Use the command 'explain', "
                "or give its .module to Detections or Answer."
            )
        return self._score_or_task

    @property
    def _input_description(self) -> str:
        """Return the sentence that commands print so that a user notices a wrong preprocessing."""
        height, width = self.size
        sentence = f"The model gets {height}x{width} pixels"
        if self._preprocessing.is_linear:
            sentence += f", with mean {self.mean} and std {self.std}"
        return f"{sentence}."

    def _for_image(self, image: Image.Image) -> "LoadedModel":
        """Return the model for this image: itself, unless its classes depend on the image.

        A detector's classes, for example, are the objects that it finds there.
        """
        if not isinstance(self._score_or_task, PerImage):
            return self
        model = replace(self, _preprocessing=self._preprocessing.fitted_to(image))
        inputs = model.preprocess(image)
        task: Any = self._score_or_task.make_task(self.module, inputs)
        with Question(task, Call(inputs)) as question:
            question.clean_columns()  # This run lets the score learn the shape of the output.
        n_classes = math.prod(question.score.class_shape)
        names = tuple(task._column_name(index) for index in range(n_classes))
        return replace(
            model, module=task, class_names=names, output="auto", _score_or_task=question.score
        )

    def _read(self, image: Tensor) -> Reading:
        """Return the reading of every class, (classes,), for a batch of one image."""
        with Question(self.module, Call(image), output=self._score) as question:
            return question.read_every_class().at(0)

    @contextmanager
    def _plain_scores(self) -> Iterator[None]:
        """Make the network return a plain tensor with a column for each class, under autocast.

        The methods of other libraries accept neither a Hugging Face output object, nor a single
        column that stands for two classes.
        """

        def to_columns(_: nn.Module, arguments: tuple[Tensor, ...], raw_output: Any) -> Tensor:
            batch_size = len(arguments[0])
            return self._score.columns(raw_output, batch_size)

        dtype = self.dtype or half_precision_of([self.module])
        with autocast(self.device, dtype), self.module.register_forward_hook(to_columns):
            yield


def find_class(query: str, names: Sequence[str]) -> int:
    """Return the index of the class that a user means.

    Args:
        query: The class's number, its name, or one of the synonyms between the name's commas.
        names: The model's class names.
    """
    # A class whose name is "7" wins over the class with the index 7.
    is_index = re.fullmatch("[0-9]+", query) and query not in names
    if is_index:
        if int(query) >= len(names):
            raise ValueError(f"There is no class {query}: the model's are 0 to {len(names) - 1}.")
        return int(query)

    matches = _classes_named(query, names)
    if len(matches) == 1:
        return matches[0]
    suggestions = matches or _classes_resembling(query, names)
    message = f"{len(matches) or 'No'} classes are named {query!r}. Pass a class's number"
    if suggestions:
        examples = [f"{index} ({names[index]})" for index in suggestions[:_MOST_SUGGESTIONS]]
        message += f", such as: {'; '.join(examples)}"
    raise ValueError(f"{message}.")


def _classes_named(query: str, names: Sequence[str]) -> list[int]:
    """Return the classes with this whole name, or else those with this synonym."""
    query = _simplify(query)
    if matches := [index for index, name in enumerate(names) if _simplify(name) == query]:
        return matches
    return [index for index, name in enumerate(names) if query in _synonyms(name)]


def _classes_resembling(query: str, names: Sequence[str]) -> list[int]:
    """Return the classes that contain the query as a word, or else at all, or else look like it."""
    query = _simplify(query)
    simple_names = [_simplify(name) for name in names]
    as_word = re.compile(rf"\b{re.escape(query)}\b")
    if matches := [index for index, name in enumerate(simple_names) if as_word.search(name)]:
        return matches
    if matches := [index for index, name in enumerate(simple_names) if query in name]:
        return matches
    first_synonyms = [_synonyms(name)[0] for name in names]
    close_spellings = difflib.get_close_matches(query, first_synonyms)
    return [index for index, synonym in enumerate(first_synonyms) if synonym in close_spellings]


def _simplify(name: str) -> str:
    """Return a name in lower case, with single spaces for its underscores and its white space."""
    return " ".join(name.casefold().replace("_", " ").split())


def _synonyms(name: str) -> list[str]:
    return [_simplify(synonym) for synonym in name.split(",")]
