"""The record that `CoIBA.explain` and `IBA.explain` return."""

from dataclasses import dataclass

from torch import Tensor

from captum_common.batch import Axes
from captum_common.maps import resize
from captum_common.plotting import Plottable, Row, brief, first_to_last


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class BottleneckExplanation(Plottable):
    """Maps with the evidence behind them, and what was chosen for you.

    Attributes:
        attribution: What `attribute` returns, as a tensor.
        target: The class explained, (B,).
        bits: The information that passes through each patch token, (B, 1, h, w).
        kept: lambda, the share of each patch token's signal that passes, (B, 1, h, w).
        confidence: Of the target on the clean input, (B,).
        bottleneck_confidence: Of the target through the fitted bottleneck, (B,).
        layers: The names of the layers that got a bottleneck.
        grid_size: The first layer's token grid, (h, w).
        n_prefix_tokens: The class, distillation and register tokens that were dropped.
        axes: The order of the first layer's axes, such as "BTD".
        n_calibration_images: How many images the statistics come from.
        self_calibrated: Whether those were synthetic.
        method: The explainer's name.
        inputs: The images explained.
    """

    attribution: Tensor
    target: Tensor
    bits: Tensor
    kept: Tensor
    confidence: Tensor
    bottleneck_confidence: Tensor
    layers: tuple[str, ...]
    grid_size: tuple[int, int]
    n_prefix_tokens: int
    axes: str
    n_calibration_images: int
    self_calibrated: bool
    method: str
    inputs: Tensor
    _axes: Axes = None
    _quantity: str = "confidence"

    def _row(self, example: int) -> Row:
        size, bits = self._of(self.inputs, example).shape[1:], self._of(self.bits, example)
        return Row(
            self.method,
            heat=resize(bits[None], size)[0],
            mask=resize(self._of(self.kept, example)[None], size)[0],
            quantity=self._quantity,
            evidence=bits,
            evidence_title=f"Bits per token\n{float(bits.sum()):,.0f} in all",
            confidence=float(self.confidence[example]),
            explained_confidence=float(self.bottleneck_confidence[example]),
            explained_title="Through the bottleneck",
            heat_unit="bits per token",
            evidence_unit="bits",
            two_sided=False,
        )

    def _own_map(self) -> Tensor:
        return self.bits

    def __repr__(self) -> str:
        return (
            f"BottleneckExplanation(target={brief(self.target)}, "
            f"confidence={brief(self.confidence)}, "
            f"bottleneck_confidence={brief(self.bottleneck_confidence)}, "
            f"layers={first_to_last(self.layers)}, grid_size={self.grid_size})"
        )
