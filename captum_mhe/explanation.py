"""This module holds the record that the MHE family's `explain` returns."""

from dataclasses import dataclass

from torch import Tensor

from captum_common.batch import Axes
from captum_common.maps import before_resizing
from captum_common.plotting import Plottable, Row, brief

from .metropolis import Trace


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class MHEExplanation(Plottable):
    """This record holds maps with the evidence behind them.

    Each tensor has the inputs' shape, or one value per example.

    Attributes:
        attribution: What `attribute` returns, as a tensor.
        mask: The map S, in [0, 1]. It equals `attribution`, unless `signed=True` was passed.
        signed: Evidence for (positive) and against (negative), scaled to [-1, 1].
        standard_error: The standard error of S at each place, by a jackknife over the chains.
        explained_input: baseline + S * (input - baseline).
        target: The class explained.
        confidence: The target's confidence on the clean input. For a regressor, this field and the
            next three hold its value. With `against`, they hold the difference of the logits.
        explained_confidence: The confidence on the explained input.
        unfitted_confidence: The same, but before S was raised to the power `gamma`.
        baseline_confidence: The confidence on the bare baseline.
        gamma: The power to which S was raised so that it keeps the confidence, or else 1. Under 1,
            S has taken in more regions. In a sampled map, the power acts on the curve that makes S
            from the effects, and not on the faint slope that keeps its flat parts in order.
        area: The mean of S.
        n_queries: The images that the model was given for this example, all told.
        acceptance_rate: The share of proposals that were accepted after burn-in.
        effective_sample_size: How many independent masks the chains' visits are worth.
        chain_agreement: The correlation between the maps of two halves of the chains.
        used_gradients: Whether the map was made from the model's gradients, or from values alone.
        samples: With `keep_samples`, for each example the trace of each stage: the proposed
            `masks`, their `distance` and `log_odds`, which were `accepted`, and those `visited`.
        method: The explainer's name.
        inputs: The images explained.
    """

    attribution: Tensor
    mask: Tensor
    signed: Tensor
    standard_error: Tensor
    explained_input: Tensor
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
    inputs: Tensor
    # If the mask is an enlargement of a grid of cells, this is the grid's shape.
    _grid: tuple[int, ...] | None = None
    _axes: Axes = None
    _quantity: str = "confidence"

    @property
    def _is_signed(self) -> bool:
        """Tell whether the user asked for the signed evidence as the attribution."""
        return self.attribution is not self.mask

    def _row(self, example: int) -> Row:
        return Row(
            self.method,
            heat=self._channels_first_example(self.mask, example),
            signed=self._is_signed,
            mask=self._channels_first_example(self.mask, example),
            evidence=self._channels_first_example(self.signed, example),
            quantity=self._quantity,
            evidence_title="Evidence",
            confidence=float(self.confidence[example]),
            explained_confidence=float(self.explained_confidence[example]),
        )

    def _map_on_grid(self) -> Tensor:
        if self._grid is None or self._is_signed:
            return self.attribution
        return before_resizing(self.mask[:, :1], self._grid)

    def __repr__(self) -> str:
        names = ("target", "confidence", "explained_confidence", "area", "n_queries")
        fields = ", ".join(f"{name}={brief(getattr(self, name))}" for name in names)
        return f"MHEExplanation({fields})"
