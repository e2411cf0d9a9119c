"""All that a sampler knows of the model and the images."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from captum_common.arguments import precise_device
from captum_common.question import Question
from captum_common.score.readings import Reading, joined

from ..cells import Cells, Grid, Segments

_FEW_CELLS = 20  # up to which masks repeat often enough to be worth remembering


class Oracle:
    """Answers for a few examples, whose masks share forward passes."""

    def __init__(
        self,
        question: Question,
        clean: Reading,
        blank: Reading | None,
        generators: Sequence[torch.Generator],
        on_queries: Callable[[int], object],
    ) -> None:
        self.clean, self._blank = clean, blank  # (examples, targets)
        self.generators = generators  # one per example
        self.device = precise_device(question.images)  # for whatever is as large as the masks
        self._question, self._on_queries = question, on_queries
        self._known: dict[object, tuple[Tensor, Reading]] = {}  # by the cells' shape

    @property
    def blank(self) -> Reading:
        assert self._blank is not None, "this sampler needs the bare baseline's reading"
        return self._blank

    def ask(self, cells: Cells, masks: Tensor, wanted: Tensor | None = None) -> Reading:
        """One round: masks (examples, n, cells) give (examples, n, targets).

        A mask that is not `wanted` costs no query, and reads as the clean image.
        """
        wanted = torch.ones(masks.shape[:2], dtype=torch.bool) if wanted is None else wanted
        examples, columns = map(torch.from_numpy, wanted.numpy().nonzero())
        answers = self.clean.map(lambda part: part[:, None].repeat(1, masks.shape[1], 1))
        if len(examples):
            few = isinstance(cells, Grid | Segments) and cells.n_cells <= _FEW_CELLS
            read = self._recall if few and masks.dtype == torch.bool else self._query
            found = read(cells, masks[examples, columns], examples)
            for answer, part in zip(answers, found, strict=True):
                answer[examples, columns] = part
        return answers

    def _query(self, cells: Cells, masks: Tensor, examples: Tensor) -> Reading:
        question = self._question

        def render(rows: slice) -> Tensor:
            self._on_queries(len(masks[rows]))
            return cells.render(masks[rows].to(question.images.device, question.dtype))

        return question.read_masked(render, examples)

    def _recall(self, cells: Cells, masks: Tensor, examples: Tensor) -> Reading:
        """Query only the masks that are new. A code is an example, and then a bit per cell."""
        bits, size = 2 ** torch.arange(masks.shape[1]), 2 ** masks.shape[1]
        starts, key = size * self._question.examples, getattr(cells, "shape", None)
        codes, known = self._known.get(key) or (
            torch.cat([starts + size - 1, starts]),
            joined([self.clean, self.blank]),
        )
        asked = size * examples + (masks.cpu() * bits).sum(1)
        if len(new := asked[~torch.isin(asked, codes)].unique()):
            known = joined([known, self._query(cells, new[:, None] & bits > 0, new // size)])
            codes = torch.cat([codes, new])
        codes, order = codes.sort()
        self._known[key] = codes, known.at(order)
        return known.at(order[torch.searchsorted(codes, asked)])
