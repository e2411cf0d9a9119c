"""`Task` is the base class of the tasks. It holds the model, and draws the explanations."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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
    """A task wraps a model, and returns one column for each thing that can be explained.

    A subclass defines `forward`, which returns (B, columns), and `_column_name`, which names a
    column. It may override the other methods to change its figure.

    Attributes:
        output_kind: What the columns hold, such as "probabilities". An explainer uses it when its
            own `output` argument is "auto".
    """

    output_kind: Kind

    def __init__(self, model: Callable[..., Any]) -> None:
        super().__init__()
        if not callable(model):
            raise TypeError(f"{type(self).__name__} takes a model or a function, not {model!r}.")
        self.model: Any = model
        # `training` is set directly, since `eval()` would also change the user's model.
        self.training = False
        if not isinstance(model, nn.Module):
            # The networks that a function calls become submodules, so that explainers find them.
            self.networks = nn.ModuleList(models_behind(model))
            self.networks.training = False

    def plot(
        self, explanations: Plottable | Sequence[Plottable], *, image: Tensor | None = None
    ) -> "Figure":
        """Return a pyplot figure with the photo, and a panel for each explanation.

        Args:
            explanations: What an explainer's `explain` or `explain_classes` returned. Only the
                first example of the batch is drawn.
            image: That example's photo, (C, H, W) in [0, 1]. None draws the input, rescaled.
        """
        from matplotlib import pyplot

        records = [explanations] if isinstance(explanations, Plottable) else explanations
        photo = image
        if photo is None:
            # All the records are of the same input, so any of them has the photo.
            any_record = records[0]
            photo = any_record._channels_first_example(any_record.inputs, 0)
        columns_with_maps = [(int(record.target[0]), record._row(0)) for record in records]
        figure = pyplot.figure(layout="constrained")
        return draw_panels(figure, [self._panels(photo, columns_with_maps)])

    def _column_name(self, column: int) -> str:
        """Return what figures and tables call this column."""
        raise NotImplementedError

    def _default_columns(self) -> list[int] | None:
        """Return the columns to explain if the user names none, or None for the predicted one."""
        return None

    def _panels(self, photo: Tensor, rows: Sequence[tuple[int, Row]]) -> list[Panel]:
        """Return a figure's panels. `rows` pairs each explained column with its explanation."""
        column_panels = [self._column_panel(photo, column, row) for column, row in rows]
        return [self._photo_panel(photo), *column_panels]

    def _photo_panel(self, photo: Tensor) -> Panel:
        """Return a figure's first panel, which shows the photo without a map."""
        return Panel(photo, "")

    def _column_panel(self, photo: Tensor, column: int, row: Row) -> Panel:
        """Return the panel that shows one column's map."""
        return Panel(photo, f"{self._column_name(column)}: {row.confidence:.2f}", row)

    @contextmanager
    def _setting_up(self) -> Iterator[None]:
        """Let a constructor run the model, and leave the model as it was.

        Inference mode is turned off, because autograd refuses tensors that were made in it, and an
        explainer may later differentiate through the tensors that the constructor stores.
        """
        with torch.inference_mode(False), borrowed([self]):
            yield

    def _single_image(self, image: Tensor) -> Tensor:
        """Return a copy of the image as (1, C, H, W), or raise if it is not exactly one image."""
        images = image_batch(image)
        if images.ndim != 4 or len(images) != 1:
            raise ValueError(
                f"{type(self).__name__} takes one image, (1, C, H, W), not shape "
                f"{tuple(images.shape)}. Make one for each image."
            )
        return images.clone()
