"""Showing a record: as a row of panels, or as a line of text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from .maps import min_max

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.image import AxesImage

PANEL_INCHES, ROW_INCHES = 2.7, 3.7
_SHOWN = 4


@dataclass(frozen=True)
class Row:
    """One example's explanation. Maps are (C, H, W) or (C, D, H, W)."""

    method: str
    heat: Tensor
    mask: Tensor  # in [0, 1]: what the explained image keeps
    evidence: Tensor  # signed, or at the method's own resolution
    evidence_title: str
    confidence: float
    explained_confidence: float
    explained_title: str = "Explained image"
    heat_unit: str = "share of the pixel that is kept"
    evidence_unit: str = "\N{LEFTWARDS ARROW} against        for \N{RIGHTWARDS ARROW}"
    two_sided: bool = True


def draw_row(axes: Sequence["Axes"], row: Row, image: Tensor, label: str) -> None:
    """Draw the photo, the overlay, the explained image and the evidence on four axes."""
    photo = _as_photo(image)
    height, width = photo.shape[:2]
    extent = (-0.5, width - 0.5, height - 0.5, -0.5)
    grey = photo.mean(-1)
    axes[0].imshow(photo)
    axes[1].imshow(grey, cmap="gray", vmin=0, vmax=1)
    heat = axes[1].imshow(_plane(row.heat), cmap="inferno", alpha=0.65, extent=extent)
    _colour_bar(axes[1], heat, row.heat_unit)
    axes[2].imshow(0.5 + _plane(row.mask)[..., None] * (photo - 0.5))
    values = _plane(row.evidence)
    limit = float(np.abs(values).max()) or 1.0
    axes[3].imshow(grey, cmap="gray", vmin=0, vmax=1)
    # One-sided values get half of the palette, so that red always means "for".
    low, palette = (-limit, "RdBu_r") if row.two_sided else (0.0, "Reds")
    evidence = axes[3].imshow(values, palette, vmin=low, vmax=limit, alpha=0.85, extent=extent)
    _colour_bar(axes[3], evidence, row.evidence_unit)
    titles = (
        f"{label}\nconfidence {row.confidence:.3f}",
        row.method,
        f"{row.explained_title}\nconfidence {row.explained_confidence:.3f}",
        row.evidence_title,
    )
    for axis, title in zip(axes, titles, strict=True):
        axis.set_title(title, fontsize=10, parse_math=False)  # a class name may hold dollar signs
        axis.set(xticks=[], yticks=[])


def _colour_bar(axis: "Axes", drawn: "AxesImage", unit: str) -> None:
    bar = axis.figure.colorbar(
        drawn, cax=axis.inset_axes((0.06, -0.07, 0.88, 0.04)), orientation="horizontal"
    )
    bar.set_label(unit, fontsize=8, labelpad=1)
    bar.ax.tick_params(labelsize=7, pad=1, length=2)
    bar.ax.locator_params(nbins=4)


class Plottable:
    """A record that can draw itself."""

    inputs: Tensor
    target: Tensor

    def plot(
        self, example: int = 0, *, image: Tensor | None = None, label: str | None = None
    ) -> "Figure":
        """Draw one example as a pyplot figure, which a notebook shows and `plt.show()` opens.

        `image` is its photo, (C, H, W) in [0, 1], and `label` its class.
        """
        from matplotlib import pyplot

        size = (4 * PANEL_INCHES, ROW_INCHES)
        figure, axes = pyplot.subplots(1, 4, figsize=size, layout="constrained")
        photo = self.inputs[example] if image is None else image
        draw_row(axes, self._row(example), photo, label or f"class {int(self.target[example])}")
        return figure

    def _row(self, example: int) -> Row:
        raise NotImplementedError

    def _own_map(self) -> Tensor:
        """The attribution, on the method's own grid if it is the upsampling of one."""
        raise NotImplementedError


def brief(values: Tensor) -> str:
    """The first few values, for a repr that fits on a line."""
    shown = [f"{v:.3g}" if isinstance(v, float) else str(v) for v in values[:_SHOWN].tolist()]
    return f"[{', '.join(shown)}{', ...' if len(values) > _SHOWN else ''}]"


def first_to_last(names: Sequence[str]) -> str:
    """A run of layers by its ends, or the one name if there is only one."""
    return " to ".join(dict.fromkeys((names[0], names[-1])))


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def _flat(values: Tensor) -> Tensor:
    """A volume is shown by its middle slice."""
    values = values.detach().cpu().float()
    return values[:, values.shape[1] // 2] if values.ndim == 4 else values


def _plane(values: Tensor) -> np.ndarray:
    return _flat(values).mean(0).numpy()


def _as_photo(image: Tensor) -> np.ndarray:
    image = _flat(image)
    if len(image) != 3:
        image = image.mean(0, keepdim=True).expand(3, -1, -1)
    if image.min() < 0 or image.max() > 1:
        image = min_max(image[None])[0]
    return image.permute(1, 2, 0).numpy()
