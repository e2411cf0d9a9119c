"""One image of a batch, for the methods that take them one at a time."""

from typing import Any

import torch
from torch import Tensor

from .classifier import Classifier


class Example:
    """Its first pass must be on the clean image, and settles the class."""

    def __init__(self, model: Classifier, index: int, target: Any) -> None:
        self.model, self.image = model, model.images[index : index + 1]
        self.target: int | None = None
        self._index, self._wanted = index, target

    def run(self, images: Tensor) -> Any:
        """One forward pass on altered copies of the image, unread."""
        return self.model.run(images, torch.full((len(images),), self._index))

    def scores(self, raw: Any, n_rows: int) -> Tensor:
        """(n_rows, classes), on the model's own scale."""
        scores = self.model.reader_of(raw, n_rows).scores(raw, n_rows)
        if self.target is None:
            self.target = int(self.model.targets(self._wanted, scores, torch.tensor([self._index])))
        return scores

    def target_scores(self, raw: Any, n_rows: int) -> Tensor:
        scores = self.scores(raw, n_rows)
        return scores[:, self.target]

    def confidence(self, images: Tensor) -> Tensor:
        """Of the target, on the CPU in float64."""
        raw = self.run(images)
        self.scores(raw, len(images))
        return self.model.reader.log_odds(raw, len(images))[:, self.target].cpu().double().sigmoid()
