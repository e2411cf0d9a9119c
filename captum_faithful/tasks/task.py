"""What the tasks share. Each turns a model's output into one column per thing to explain."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from captum_common.batch import image_batch
from captum_common.model_state import borrowed, models_behind
from captum_common.plotting import Panel, Plottable, Row, draw_panels
from captum_common.score.classes import Kind

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Task(nn.Module):
    output_kind: Kind

    def __init__(self, model: Callable[..., Any]) -> None:
        super().__init__()
        if not callable(model):
            raise TypeError(f"{type(self).__name__} takes a model or a function, not {model!r}.")
        self.model: Any = model
        self.training = False
        if not isinstance(model, nn.Module):  # so that explainers find the networks behind it
            self.networks = nn.ModuleList(models_behind(model))
            self.networks.training = False

    def plot(
        self, explanations: Plottable | Sequence[Plottable], *, image: Tensor | None = None
    ) -> "Figure":
        """Draw a panel for each record of `explain` or `explain_classes`, as a pyplot figure.

        Args:
            explanations: Of each, the first example is drawn.
            image: Its photo, (C, H, W) in [0, 1]. None is the input, rescaled.
        """
        from matplotlib import pyplot

        records = [explanations] if isinstance(explanations, Plottable) else explanations
        photo = records[0]._of(records[0].inputs, 0) if image is None else image
        rows = [(int(record.target[0]), record._row(0)) for record in records]
        return draw_panels(pyplot.figure(layout="constrained"), [self._panels(photo, rows)])

    def _panels(self, photo: Tensor, rows: Sequence[tuple[int, Row]]) -> list[Panel]:
        """The picture of some columns."""
        return [self._opening(photo), *(self._panel(photo, *pair) for pair in rows)]

    def _opening(self, photo: Tensor) -> Panel:
        return Panel(photo, "")

    def _panel(self, photo: Tensor, column: int, row: Row) -> Panel:
        return Panel(photo, f"{self._name(column)}: {row.confidence:.2f}", row)

    def _name(self, column: int) -> str:
        raise NotImplementedError

    def _subjects(self) -> list[int] | None:
        """The columns that deserve a panel unasked. None is the predicted one."""
        return None

    def _once(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """For a constructor's pass, whose results autograd may have to save later."""
        with torch.inference_mode(False), borrowed([self]):
            return function(*arguments)


def one_image(image: Any, task: Task) -> Tensor:
    images = image_batch(image)
    if images.ndim != 4 or len(images) != 1:
        raise ValueError(
            f"{type(task).__name__} takes one image, (1, C, H, W), not shape "
            f"{tuple(images.shape)}. Make one for each image."
        )
    return images.clone()
