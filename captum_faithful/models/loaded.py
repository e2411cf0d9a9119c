"""`LoadedModel`: a network, with all that is known of its input and its output."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from captum_common.forward import Forward
from captum_common.model_state import half_precision_of
from captum_common.precision import autocast
from captum_common.readings import Reading
from captum_common.scores import Output, Score

from .parts import PerImage
from .preprocessing import Preprocessing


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
    _checkpoint: str | None = None  # the file's name

    @property
    def _title(self) -> str:
        """Figures and pages call the model by this title."""
        return f"{self.name} ({self._checkpoint})" if self._checkpoint else self.name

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
        """The network takes inputs of this height and width."""
        return self._preprocessing.size

    @property
    def mean(self) -> tuple[float, ...]:
        """This is subtracted from pixels in [0, 1], for each channel."""
        return self._preprocessing.normalisation.mean

    @property
    def std(self) -> tuple[float, ...]:
        """The pixels are divided by this, once the mean is subtracted."""
        return self._preprocessing.normalisation.std

    @property
    def _input_description(self) -> str:
        """The commands print this, so that a user notices a preprocessing that is not theirs."""
        sentence = f"The model gets {self.size[0]}x{self.size[1]} pixels"
        if self._preprocessing.is_linear:
            sentence += f", with mean {self.mean} and std {self.std}"
        return f"{sentence}."

    def preprocess(self, *images: Image.Image) -> Tensor:
        """Return the images as the network takes them, in one batch on its device."""
        return torch.stack([self._preprocessing(image) for image in images]).to(self.device)

    def pixels(self, image: Image.Image) -> Tensor:
        """Return the part of the image that the network sees, (C, H, W) in [0, 1], for drawing."""
        return self._preprocessing.pixels(image)

    def _for_image(self, image: Image.Image) -> "LoadedModel":
        """Return a model with fixed columns. A detector's are the objects in this image."""
        if not isinstance(self._tried, PerImage):
            return self
        sized = replace(self, _preprocessing=self._preprocessing.fitted_to(image))
        task: Any = self._tried.make_task(self.module, x := sized.preprocess(image))
        with Forward(task, x) as forward:
            forward.clean_columns()
        score = forward.score
        names = tuple(map(task._name, range(math.prod(score.class_shape))))
        return replace(sized, module=task, class_names=names, output="auto", _tried=score)

    def _read(self, image: Tensor) -> Reading:
        """Return the reading of every class, (classes,), for a batch of one image."""
        with Forward(self.module, image, output=self._score) as forward:
            return forward.read_every_class().at(0)

    @contextmanager
    def _plain_scores(self) -> Iterator[None]:
        """Make the network return a plain tensor with a column for each class, under `dtype`.

        Other people's methods take neither a Hugging Face output nor one column for two classes.
        """

        def as_tensor(_: nn.Module, arguments: Any, raw: Any) -> Tensor:
            return self._score.columns(raw, len(arguments[0]))

        lower = autocast(self.device, self.dtype or half_precision_of([self.module]))
        with self.module.register_forward_hook(as_tensor), lower:
            yield

    def __repr__(self) -> str:
        return f"LoadedModel({self.name!r}, {len(self.class_names)} classes, on {self.device})"
