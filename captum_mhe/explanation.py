"""This module holds the record that the MHE family's `explain` returns."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from captum_common.arguments import Tensors, as_tuple, single
from captum_common.axes import Axes
from captum_common.checks import is_integer
from captum_common.item_plots import Names, draw_items
from captum_common.maps import before_resizing
from captum_common.packing import Segment
from captum_common.plotting import Plottable, Row, brief

from .metropolis import Trace

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class MHEExplanation(Plottable):
    """This record holds maps with the evidence behind them.

    Each tensor has the inputs' shape, or one value per example. For a tuple of several inputs,
    a field with their shape is a tuple too.

    Attributes:
        attribution: What `attribute` returns, as a tensor.
        mask: The map S, in [0, 1]. It equals `attribution`, unless `signed=True` was passed.
        signed: Evidence for (positive) and against (negative), scaled to [-1, 1].
        standard_error: The standard error of S at each place, by a jackknife over the chains.
        effects: For a table, a text or a tuple, `signed` before it was scaled: how much the
            target's log-odds, or the model's value, rises on average when a feature is shown
            and not hidden. It is None for images.
        effect_error: The standard error of the effects, which is 0 where they are exact.
        explained_input: baseline + S * (input - baseline). Token ids are not blended: a token is
            kept if S is 1/2 or more.
        target: The class explained.
        confidence: The target's confidence on the clean input. For a regressor, this field and the
            next three hold its value. With `against`, they hold the difference of the logits.
        explained_confidence: The confidence on the explained input.
        unfitted_confidence: The same, but before S was raised to the power `gamma`.
        baseline_confidence: The confidence on the bare baseline.
        gamma: The power to which S was raised so that it keeps the confidence, or else 1. Under 1,
            S has taken in more regions. In a sampled map, the power acts on the curve that makes S
            from the effects, and not on the faint slope that keeps its flat parts in order.
        area: The mean of S, without the padding.
        n_queries: The inputs that the model was given for this example, all told.
        acceptance_rate: The share of proposals that were accepted after burn-in.
        effective_sample_size: How many independent masks the chains' visits are worth.
        chain_agreement: The correlation between the maps of two halves of the chains.
        used_gradients: Whether the map was made from the model's gradients, or from values alone.
        samples: With `keep_samples`, for each example the trace of each stage: the proposed
            `masks`, their `distance` and `log_odds`, which were `accepted`, and those `visited`.
        method: The explainer's name.
        inputs: The inputs explained.
    """

    attribution: Tensors
    mask: Tensors
    signed: Tensors
    standard_error: Tensors
    effects: Tensors | None
    effect_error: Tensors | None
    explained_input: Tensors
    target: Tensor
    confidence: Tensor
    explained_confidence: Tensor
    unfitted_confidence: Tensor
    baseline_confidence: Tensor
    gamma: Tensor
    area: Tensor
    n_queries: Tensor
    acceptance_rate: Tensor
    effective_sample_size: Tensor
    chain_agreement: Tensor
    used_gradients: Tensor
    samples: tuple[tuple[Trace, ...], ...] | None
    method: str
    inputs: Tensors
    # For a table, a text or a tuple, this describes each tensor.
    _segments: tuple[Segment, ...] = ()
    # If the mask is an enlargement of a grid of cells, this is the grid's shape.
    _grid: tuple[int, ...] | None = None
    _axes: Axes = None
    _quantity: str = "confidence"

    def plot(
        self,
        example: int = 0,
        *,
        image: Tensor | None = None,
        label: str | None = None,
        names: Names = None,
    ) -> "Figure":
        """Draw one example as a pyplot figure, which a notebook shows and `plt.show()` opens.

        A table is shown as bars, a text as coloured words, and a tuple as one panel for each
        tensor. A volume is shown by its middle slice, a clip as frames, and a signal as lines.

        Args:
            example: The example's position in the batch.
            image: Its photo in [0, 1], as (C, H, W), or a clip or a volume in the inputs' layout.
                None draws the input, rescaled. It is for inputs that are one batch of images.
            label: The name of its class. None shows the target's number.
            names: The names of a table's columns, or the example's tokens. For a tuple of inputs,
                this is a tuple with such a list, or None, for each tensor.
        """
        if not is_integer(example):
            raise TypeError("The first argument is the example's number. Pass names= by keyword.")
        if not self._segments:
            if names is not None:
                raise ValueError("names are for the columns of a table, or for tokens.")
            return super().plot(example, image=image, label=label)
        if image is not None:
            raise ValueError("image is for one batch of images. Pass names= instead.")

        def of_example(tensors: Tensors | None) -> list[Tensor]:
            return [tensor[example].cpu() for tensor in as_tuple(tensors)]

        title = (
            f"{label or self._default_label(example, self._quantity)}: {self._quantity} "
            f"{self.confidence[example]:.4g}, and {self.baseline_confidence[example]:.4g} with "
            "everything hidden"
        )
        unit = "log-odds" if self._quantity == "confidence" else self._quantity
        return draw_items(
            self._segments,
            of_example(self.inputs),
            of_example(self.effects),
            of_example(self.effect_error),
            names=names,
            title=title,
            unit=f"{self.method}: effect on the {unit}",
        )

    @property
    def _is_signed(self) -> bool:
        """Tell whether the user asked for the signed evidence as the attribution."""
        return self.attribution is not self.mask

    def _row(self, example: int) -> Row:
        return Row(
            method=self.method,
            heat=self._channels_first_example(self.mask, example),
            signed=self._is_signed,
            inputs=self._channels_first_example(self.inputs, example),
            explained_input=self._channels_first_example(self.explained_input, example),
            evidence=self._channels_first_example(self.signed, example),
            quantity=self._quantity,
            evidence_title="Evidence",
            confidence=float(self.confidence[example]),
            explained_confidence=float(self.explained_confidence[example]),
        )

    def _map_on_grid(self) -> Tensor:
        attribution: Tensor = single(self.attribution, "attribution")
        if self._grid is None or self._is_signed:
            return attribution
        return before_resizing(attribution[:, :1], self._grid)

    def __repr__(self) -> str:
        names = ("target", "confidence", "explained_confidence", "area", "n_queries")
        fields = ", ".join(f"{name}={brief(getattr(self, name))}" for name in names)
        return f"MHEExplanation({fields})"
