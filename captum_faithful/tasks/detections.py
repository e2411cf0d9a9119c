"""`Detections` explains why a detector found an object."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torchvision.ops import box_convert, box_iou

from captum_common.plotting import Panel, Row
from captum_common.question import NothingToExplainError
from captum_common.score.classes import confidences
from captum_common.score.outputs import field_of

from .task import Task


class _Candidates(NamedTuple):
    """The candidates are the n boxes that a detector finds in one image, each with m labels.

    A torchvision detector gives a box one label. A Hugging Face detector gives it every class.
    `scores` holds the detector's confidence in each label.
    """

    boxes: Tensor  # (n, 4)
    labels: Tensor  # (n, m)
    scores: Tensor  # (n, m)


class Detections(Task):
    """This task scores how well each of an image's K objects is still detected after masking.

    The output is (B, K), so an explainer's `target=k` explains object k. The score is that of
    D-RISE (Petsiuk et al., CVPR 2021). For an object with the box b and the label c, it is the
    maximum over all detections d of IoU(b, d's box) * (d's confidence in c).

    Args:
        detector: A torchvision or Hugging Face detector, or a function from a batch to a list with
            a dict of `boxes`, `labels` and `scores` for each image.
        image: The image that holds the objects, (1, C, H, W), as the detector takes it.
        threshold: The least confidence at which a detection counts as an object.
        boxes: Objects to explain in place of the detected ones, such as one that was missed. They
            are (K, 4), as x0, y0, x1, y1 in the image's pixels, and need `labels`.
        labels: Their classes, as the detector numbers them.
        no_object: Whether the last of a Hugging Face detector's classes is "no object", as in
            DETR, so that the classes share a softmax. If not, each class has its own sigmoid. By
            default, this is worked out from the model's configuration.

    Attributes:
        boxes: The objects' boxes, (K, 4). Detected objects are sorted by falling confidence.
        labels: The objects' classes, (K,).
        scores: The objects' scores on the clean image, (K,).

    Examples:
        >>> objects = Detections(detector, image)
        >>> objects.plot(MHE(objects).explain_classes(image, range(len(objects.boxes))))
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
        image = self._single_image(image)
        self._image_size = image.shape[2:]
        self._no_object = no_object

        # A Hugging Face detector has a configuration, also when it lies inside a user's wrapper.
        configs = [module.config for module in self.modules() if hasattr(module, "config")]
        # An open-vocabulary detector has a text encoder, and its classes are the user's prompts.
        self._is_prompted = any(hasattr(config, "text_config") for config in configs)
        self._class_names = {} if self._is_prompted else _class_names_in(configs)
        with self._setting_up():
            self._choose_objects(image, threshold, boxes, labels)

    def forward(self, images: Tensor) -> Tensor:
        """Return how well each of the K objects is still detected in each image, (B, K)."""
        if images.shape[2:] != self._image_size:
            raise ValueError(
                f"The boxes belong to an image of size {tuple(self._image_size)}, not "
                f"{tuple(images.shape[2:])}. Make a Detections for each image."
            )
        return torch.stack([self._score_objects(candidates) for candidates in self._detect(images)])

    def _choose_objects(self, image: Tensor, threshold: float, boxes: Any, labels: Any) -> None:
        """Store the objects to explain: the user's if there are any, and else the detected ones."""
        (candidates,) = self._detect(image)
        if boxes is None and labels is None:
            boxes, labels = _confident_objects(candidates, threshold)
        boxes, labels = _checked_objects(boxes, labels)
        device = candidates.boxes.device
        self.register_buffer("boxes", boxes.to(device, copy=True))
        self.register_buffer("labels", labels.to(device, copy=True))
        self.register_buffer("scores", self._score_objects(candidates))

    def _score_objects(self, candidates: _Candidates) -> Tensor:
        """Return each object's best match among one image's n candidates, (K,)."""
        object_labels = self.labels.to(candidates.labels.device)
        labels_match = candidates.labels[..., None] == object_labels  # (n, m, K)
        confidence = (candidates.scores[..., None] * labels_match).sum(dim=1)  # (n, K)
        overlap = box_iou(candidates.boxes, self.boxes.to(candidates.boxes))  # (n, K)
        # A row of zeros is added, so that the score is 0 if there is no candidate at all.
        matches = pad(overlap * confidence, (0, 0, 0, 1))
        return matches.amax(dim=0)

    def _detect(self, images: Tensor) -> list[_Candidates]:
        """Run the detector, and return each image's candidates."""
        output = self.model(images)
        if field_of(output, "pred_boxes") is not None:
            return self._from_hugging_face(output)
        if not _has_torchvision_format(output):
            raise TypeError(
                f"The detector returned a {type(output).__name__}. Wrap it so that it returns a "
                "list with a dict of 'boxes', 'labels' and 'scores' for each image."
            )
        return [_from_torchvision(detections, images.device) for detections in output]

    def _from_hugging_face(self, output: Any) -> list[_Candidates]:
        """Read an output that has a fixed number of boxes, each with a logit for every class."""
        logits = torch.as_tensor(field_of(output, "logits"))
        if self._last_class_is_no_object(n_logits=logits.shape[-1]):
            scores = confidences(logits, exclusive=True)[..., :-1]
        else:
            scores = confidences(logits, exclusive=False)
        labels = torch.arange(scores.shape[-1], device=scores.device).expand_as(scores)

        # The boxes come as centres and sizes, in fractions of the image's width and height.
        relative_boxes = torch.as_tensor(field_of(output, "pred_boxes")).float()
        corners = box_convert(relative_boxes, "cxcywh", "xyxy")
        height, width = self._image_size
        boxes = corners * corners.new_tensor([width, height, width, height])
        return [_Candidates(boxes[i], labels[i], scores[i]) for i in range(len(boxes))]

    def _last_class_is_no_object(self, n_logits: int) -> bool:
        """Tell whether the last logit is "no object", so that the classes share a softmax."""
        if self._no_object is not None:
            return self._no_object
        if self._is_prompted:
            return False
        n_extra_logits = n_logits - len(self._class_names)
        if n_extra_logits not in (0, 1):
            raise ValueError(
                "Without a configuration that fits, the logits can be read in two ways. Pass "
                "no_object=True if the last class is 'no object', as in DETR, or else False."
            )
        return n_extra_logits == 1

    def _column_name(self, column: int) -> str:
        label = int(self.labels[column])
        if self._is_prompted:
            return f"prompt {label}"
        return self._class_names.get(label, f"class {label}")

    def _default_columns(self) -> list[int]:
        return list(range(len(self.boxes)))

    def _photo_panel(self, photo: Tensor) -> Panel:
        return Panel(photo, "", boxes=self.boxes)

    def _column_panel(self, photo: Tensor, column: int, row: Row) -> Panel:
        # A box stays exactly in place only if most of the image is shown, so a map that keeps the
        # score is bright nearly everywhere. The evidence shows where the object's score comes from.
        signed_row = replace(row, signed=row.two_sided)
        panel = super()._column_panel(photo, column, signed_row)
        return replace(panel, boxes=self.boxes[column][None])


def _class_names_in(configs: Sequence[Any]) -> dict[int, str]:
    """Return the class names of the first configuration that has any."""
    for config in configs:
        if hasattr(config, "id2label"):
            return config.id2label
    return {}


def _has_torchvision_format(output: object) -> bool:
    """Tell whether the output is a list of dicts with boxes, labels and scores."""
    if not isinstance(output, list | tuple):
        return False
    required = {"boxes", "labels", "scores"}
    return all(isinstance(entry, Mapping) and required.issubset(entry) for entry in output)


def _from_torchvision(detections: Mapping[str, Any], device: torch.device) -> _Candidates:
    """Read one image's detections, each of which has a single label."""
    boxes = torch.as_tensor(detections["boxes"], dtype=torch.float32, device=device)
    labels = torch.as_tensor(detections["labels"], device=device)
    scores = torch.as_tensor(detections["scores"], dtype=torch.float32, device=device)
    return _Candidates(boxes.reshape(-1, 4), labels.reshape(-1, 1), scores.reshape(-1, 1))


def _confident_objects(candidates: _Candidates, threshold: float) -> tuple[Tensor, Tensor]:
    """Return the boxes and the labels that reach the threshold, with the most confident first."""
    best_scores, best_label_indices = candidates.scores.max(dim=1)
    n_confident = int((best_scores >= threshold).sum())
    if n_confident == 0:
        highest = max(best_scores.tolist(), default=0)
        raise NothingToExplainError(
            f"The detector finds nothing with a confidence of {threshold} or more (its best is "
            f"{highest:.2f}). Lower the threshold, check the preprocessing, or pass boxes= and "
            "labels=."
        )
    chosen = best_scores.argsort(descending=True, stable=True)[:n_confident]
    return candidates.boxes[chosen], candidates.labels[chosen, best_label_indices[chosen]]


def _checked_objects(boxes: Any, labels: Any) -> tuple[Tensor, Tensor]:
    """Return the boxes, (K, 4), and the labels, (K,), as tensors, or raise if they are wrong."""
    if boxes is None or labels is None:
        raise ValueError("boxes and labels go together: pass both.")
    boxes = torch.atleast_2d(torch.as_tensor(boxes)).detach().float()
    labels = torch.as_tensor(labels).flatten().long()
    has_box_per_label = boxes.shape == (len(labels), 4)
    if not has_box_per_label or not (boxes[:, 2:] > boxes[:, :2]).all():
        raise ValueError(
            f"boxes must be {len(labels)} rows, one per label, of x0, y0, x1, y1 in pixels, with "
            f"x0 < x1 and y0 < y1; not {boxes.tolist()}."
        )
    return boxes, labels
