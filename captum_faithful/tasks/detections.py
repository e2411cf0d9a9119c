"""Why a detector found an object: the score of D-RISE (Petsiuk et al., CVPR 2021)."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torchvision.ops import box_convert, box_iou

from captum_common.plotting import Panel, Row
from captum_common.question import NothingToExplainError
from captum_common.score.classes import confidences
from captum_common.score.outputs import field_of

from .task import Task, one_image


class _Candidates(NamedTuple):
    """What a detector sees in one image. Each box may have several labels."""

    boxes: Tensor  # (n, 4)
    labels: Tensor  # (n, m)
    scores: Tensor  # (n, m)


class Detections(Task):
    """Images in, one column per object out: the best overlap with its box, times the confidence
    in its label, among an image's detections.

    Args:
        detector: A torchvision or Hugging Face detector, or a function from a batch to a list with
            a dict of `boxes`, `labels` and `scores` for each image.
        image: (1, C, H, W), as the detector takes it.
        threshold: The least confidence of an object.
        boxes: With `labels`, objects of your choice in place of the detected ones, such as one
            that was missed: (K, 4), as x0, y0, x1, y1 in the image's pixels.
        labels: Their classes, as the detector numbers them.
        no_object: Whether the last of a Hugging Face detector's classes is "no object", as in
            DETR; if not, each has a sigmoid. None asks the model's configuration.

    Attributes:
        boxes: (K, 4). Detected objects come by falling confidence.
        labels: (K,).
        scores: (K,), on the clean image.

    Examples:
        >>> found = Detections(detector, image)
        >>> found.plot(MHE(found).explain_classes(image, range(len(found.boxes))))
    """

    output_kind = "similarity"
    boxes: Tensor
    labels: Tensor
    scores: Tensor

    def __init__(
        self,
        detector: Callable[..., Any],
        image: Tensor,
        threshold: float = 0.5,
        *,
        boxes: Any = None,
        labels: Any = None,
        no_object: bool | None = None,
    ) -> None:
        super().__init__(detector)
        image = one_image(image, self)
        self._size, self._no_object = image.shape[2:], no_object
        configs: list[Any] = [getattr(module, "config", None) for module in self.modules()]
        names = (config.id2label for config in configs if hasattr(config, "id2label"))
        # The classes of an open-vocabulary detector are its prompts, each with a sigmoid.
        self._is_prompted = any(hasattr(config, "text_config") for config in configs)
        self._classes: dict[int, str] = {} if self._is_prompted else next(names, {})
        self._once(self._choose_objects, image, threshold, boxes, labels)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:] != self._size:
            raise ValueError(
                f"The boxes belong to an image of size {tuple(self._size)}, not "
                f"{tuple(images.shape[2:])}. Make a Detections for each image."
            )
        return torch.stack([self._scores(found) for found in self._detect(images)])

    def _choose_objects(self, image: Tensor, threshold: float, boxes: Any, labels: Any) -> None:
        (found,) = self._detect(image)
        if boxes is None and labels is None:
            boxes, labels = _confident(found, threshold)
        for name, values in zip(("boxes", "labels"), _checked(boxes, labels), strict=True):
            self.register_buffer(name, values.to(found.boxes.device, copy=True))
        self.register_buffer("scores", self._scores(found))

    def _scores(self, found: _Candidates) -> Tensor:
        is_own = found.labels[..., None] == self.labels.to(found.labels.device)
        confidence = (found.scores[..., None] * is_own).sum(1)
        overlap = box_iou(found.boxes, self.boxes.to(found.boxes))
        return pad(overlap * confidence, (0, 0, 0, 1)).amax(0)  # 0 where nothing is detected

    def _detect(self, images: Tensor) -> list[_Candidates]:
        raw = self.model(images)
        if (relative := field_of(raw, "pred_boxes")) is not None:
            return self._from_queries(torch.as_tensor(relative).float(), field_of(raw, "logits"))
        if not isinstance(raw, list | tuple) or not all(map(_is_torchvisions, raw)):
            raise TypeError(
                f"The detector returned a {type(raw).__name__}. Wrap it so that it returns a list "
                "with a dict of 'boxes', 'labels' and 'scores' for each image."
            )
        on_device = partial(torch.as_tensor, device=images.device)
        return [
            _Candidates(
                on_device(one["boxes"], dtype=torch.float32).reshape(-1, 4),
                on_device(one["labels"]).reshape(-1, 1),
                on_device(one["scores"], dtype=torch.float32).reshape(-1, 1),
            )
            for one in raw
        ]

    def _from_queries(self, relative: Tensor, logits: Any) -> list[_Candidates]:
        logits, no_object = torch.as_tensor(logits), self._no_object
        if no_object is None and self._is_prompted:
            no_object = False
        if no_object is None and logits.shape[-1] - len(self._classes) not in (0, 1):
            raise ValueError(
                "Without a configuration that fits, the logits can be read in two ways. Pass "
                "no_object=True if the last class is 'no object', as in DETR, or else False."
            )
        if no_object is None:
            no_object = logits.shape[-1] == len(self._classes) + 1
        scores = confidences(logits, no_object)[..., : logits.shape[-1] - no_object]
        boxes = box_convert(relative.float(), "cxcywh", "xyxy")
        boxes = boxes * boxes.new_tensor(self._size[::-1]).repeat(2)
        labels = torch.arange(scores.shape[-1], device=scores.device).expand_as(scores)
        return [_Candidates(*parts) for parts in zip(boxes, labels, scores, strict=True)]

    def _name(self, column: int) -> str:
        label = int(self.labels[column])
        return self._classes.get(label, f"{'prompt' if self._is_prompted else 'class'} {label}")

    def _subjects(self) -> list[int]:
        return list(range(len(self.boxes)))

    def _opening(self, photo: Tensor) -> Panel:
        return Panel(photo, "", boxes=self.boxes)

    def _panel(self, photo: Tensor, column: int, row: Row) -> Panel:
        return replace(super()._panel(photo, column, row), boxes=self.boxes[column][None])


def _is_torchvisions(found: Any) -> bool:
    return isinstance(found, Mapping) and found.keys() >= {"boxes", "labels", "scores"}


def _confident(found: _Candidates, threshold: float) -> tuple[Tensor, Tensor]:
    scores, best = found.scores.max(1)
    order = scores.argsort(descending=True, stable=True)[: int((scores >= threshold).sum())]
    if not len(order):
        raise NothingToExplainError(
            f"The detector finds nothing with a confidence of {threshold} or more (its best is "
            f"{max(scores.tolist(), default=0):.2f}). Lower the threshold, check the "
            "preprocessing, or pass boxes= and labels=."
        )
    return found.boxes[order], found.labels[order, best[order]]


def _checked(boxes: Any, labels: Any) -> tuple[Tensor, Tensor]:
    if boxes is None or labels is None:
        raise ValueError("boxes and labels go together: pass both.")
    boxes = torch.atleast_2d(torch.as_tensor(boxes)).detach().float()
    labels = torch.as_tensor(labels).flatten().long()
    if boxes.shape != (len(labels), 4) or not (boxes[:, 2:] > boxes[:, :2]).all():
        raise ValueError(
            f"boxes must be {len(labels)} rows, one per label, of x0, y0, x1, y1 in pixels, with "
            f"x0 < x1 and y0 < y1; not {boxes.tolist()}."
        )
    return boxes, labels
