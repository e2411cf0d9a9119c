"""Telling when masking has no effect, so that no map is made out of rounding noise."""

from torch import Tensor

NO_SIGNAL = (
    "The target's score is the same under every mask, so there is no signal and the map is zero. "
    "Check that the model reads its input, that the input differs from the baseline, and that "
    "the scores are not saturated probabilities (return logits instead)."
)


def is_flat(log_odds: Tensor) -> bool:
    """Whether the scores differ by no more than float32's rounding."""
    if log_odds.numel() == 0:
        return True
    low, high = log_odds.aminmax()
    return bool(high - low <= 1e-6 * max(1.0, float(log_odds.abs().max())))
