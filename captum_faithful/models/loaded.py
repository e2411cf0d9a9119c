"""`LoadedModel`: a network, with all that is known of its input and its output.

What a source of models is asked for, and what it gives.

Class names: reading them from a file, and finding a class by one.
"""

import csv
import difflib
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import dropwhile
from pathlib import Path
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

Weights = Mapping[str, Tensor]


@dataclass(frozen=True)
class ModelRequest:
    name: str
    pretrained: bool = True  # not when a checkpoint will replace the weights
    n_classes: int | None = None  # if the checkpoint's differ from the architecture's
    n_channels: int | None = None  # likewise
    prompts: Sequence[str] = ()
    features: bool = False  # embeddings are wanted, and not classes
    size: Size | None = None
    dtype: torch.dtype | None = None
    training: Mapping[str, Any] = field(default_factory=dict)  # the checkpoint's own options
    network: Any = None  # if the user has built it

    def head(self, keyword: str) -> dict[str, Any]:
        return {} if self.n_classes is None else {keyword: self.n_classes}


class PerImage(NamedTuple):
    """For a model whose columns differ from image to image."""

    make_task: Callable[[nn.Module, Tensor], nn.Module]
    default_method: str | None = None


class ModelParts(NamedTuple):
    module: nn.Module
    preprocessing: Preprocessing | None  # its library's, if that has one
    class_names: Sequence[str] | None = None
    tokenizer: Any = None  # of a CLIP model
    per_image: PerImage | None = None
    is_retrained: bool = False  # then only the user knows whether that preprocessing still holds
    size: Size | None = None  # if the network takes no other


_MOST_HEADINGS = 5


def read_class_names(path: Path) -> tuple[str, ...]:
    """One name per line, with or without its index; or JSON, as a list or a mapping."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        if "\0" in text:  # UTF-16 without a byte order mark
            raise UnicodeError
        if path.suffix.lower() != ".json":
            return _names_in([line.strip() for line in text.splitlines() if line.strip()], path)
        content = json.loads(text)
    except FileNotFoundError:
        raise ValueError(
            f"There is no file {path}. Class names go in one, a name a line."
        ) from None
    except UnicodeError:
        raise ValueError(f"The class names in {path} are not UTF-8. Save them as that.") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"The class names in {path} are not valid JSON: {error}.") from None
    if isinstance(content, dict):
        by_name = all(isinstance(value, int) for value in content.values())
        by_index = {str(v) if by_name else k: k if by_name else v for k, v in content.items()}
        content = [by_index.get(str(index)) for index in range(len(content))]
        # ImageNet's own index gives [wnid, name].
        content = [name[-1] if isinstance(name, list) and name else name for name in content]
    if not isinstance(content, list) or not all(isinstance(name, str) for name in content):
        raise ValueError(f"{path} must hold a list of names, or map the indices from 0 to names.")
    return tuple(content)


def _names_in(lines: Sequence[str], path: Path) -> tuple[str, ...]:
    """A table of indices and names, in either order and under any headings; or else the lines."""
    for separator in ",;\t|: ":
        rows = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ")
        table = [cells for row in rows if (cells := [c for c in row if c.strip()])]
        for ordered in ([*table], [[row[-1], *row[:-1]] for row in table]):
            body = [*dropwhile(lambda row: not _is_numbered(row), ordered)]
            if len(body) < max(len(table) - _MOST_HEADINGS, 2) or not all(map(_is_numbered, body)):
                continue
            if separator != " " and len(body) < len(table) and len(table[-len(body) - 1]) > 2:
                raise ValueError(f"{path} has more columns than index and name. Remove the others.")
            glue = ", " if separator == "," else separator
            names = {int(index): glue.join(name).strip() for index, *name in body}
            whole = min(names) < 2 and max(names) - min(names) + 1 == len(names) == len(body)
            # With spaces, "1 euro" and "level 2" may well be the names themselves.
            distinct = len(set(names.values())) > len(names) / 2
            if whole and (separator != " " or distinct):
                return tuple(name for _, name in sorted(names.items()))
            if separator in ",;\t|":
                raise ValueError(f"The indices in {path} must run from 0 or 1, each once.")
    if sum(bool(re.match(r"[\d.]+\s*[,;\t|]", line)) for line in lines) > len(lines) / 2:
        raise ValueError(f"{path} looks like a table, but not every row is an index and a name.")
    return tuple(lines)


def _is_numbered(row: Sequence[str]) -> bool:
    return len(row) > 1 and row[0].strip().isdecimal()


def find_class(wanted: str, names: Sequence[str]) -> int:
    """The index for a class's number, its name, or one of the synonyms between its commas."""
    if re.fullmatch("[0-9]+", wanted) and wanted not in names:
        if int(wanted) >= len(names):
            raise ValueError(f"There is no class {wanted}: the model's are 0 to {len(names) - 1}.")
        return int(wanted)
    key = _plain(wanted)
    synonyms = [[_plain(part) for part in name.split(",")] for name in names]
    matches = [index for index, name in enumerate(names) if _plain(name) == key]
    matches = matches or [index for index, parts in enumerate(synonyms) if key in parts]
    if len(matches) == 1:
        return matches[0]
    word = re.compile(rf"\b{re.escape(key)}\b")
    similar = matches or [index for index, name in enumerate(names) if word.search(_plain(name))]
    similar = similar or [index for index, name in enumerate(names) if key in _plain(name)]
    if not similar:
        close = difflib.get_close_matches(key, [parts[0] for parts in synonyms])
        similar = [index for index, parts in enumerate(synonyms) if parts[0] in close]
    offers = "; ".join(f"{index} ({names[index]})" for index in similar[:5])
    raise ValueError(
        f"{len(matches) or 'No'} classes are named {wanted!r}. Pass a class's number"
        + (f", such as: {offers}." if offers else ".")
    )


def _plain(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").split())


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
        with Question(task, Call(x)) as question:
            question.clean_columns()
        score = question.score
        names = tuple(map(task._name, range(math.prod(score.class_shape))))
        return replace(sized, module=task, class_names=names, output="auto", _tried=score)

    def _read(self, image: Tensor) -> Reading:
        """Return the reading of every class, (classes,), for a batch of one image."""
        with Question(self.module, Call(image), output=self._score) as question:
            return question.read_every_class().at(0)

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
