"""All that a sampler knows of the model and the images."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from captum_common.forward import Forward
from captum_common.scores import Reading

from ..cells import Cells


class Oracle:
    """Answers for a few examples, whose masks share forward passes."""

    def __init__(
        self,
        forward: Forward,
        clean: Reading,
        generators: Sequence[torch.Generator],
        on_queries: Callable[[int], object],
    ) -> None:
        self.clean = clean  # (examples, targets)
        self.generators = generators  # one per example
        self._forward, self._on_queries = forward, on_queries

    def ask(
        self, cells: Cells, masks: Tensor, wanted: Tensor | None = None, n_proposals: int = 1
    ) -> Reading:
        """One round: masks (examples, n, cells) give (examples, n, targets).

        A mask that is not `wanted` costs no query, and reads as the clean image.
        """
        wanted = torch.ones(masks.shape[:2], dtype=torch.bool) if wanted is None else wanted
        examples, columns = wanted.nonzero(as_tuple=True)
        forward = self._forward

        def render(rows: slice) -> Tensor:
            values = masks[examples[rows], columns[rows]].to(forward.images.device, forward.dtype)
            self._on_queries(len(values))
            return cells.render(values, columns[rows] // n_proposals)

        answers = self.clean.map(lambda part: part[:, None].repeat(1, masks.shape[1], 1))
        if len(examples):
            for answer, part in zip(answers, forward.read_masked(render, examples), strict=True):
                answer[wanted] = part
        return answers
