"""What the frozen records that `explain` returns have in common."""

from torch import Tensor

_SHOWN = 4


def brief(values: Tensor) -> str:
    """The first few values, for a repr that fits on a line."""
    shown = [f"{v:.3g}" if isinstance(v, float) else str(v) for v in values[:_SHOWN].tolist()]
    return f"[{', '.join(shown)}{', ...' if len(values) > _SHOWN else ''}]"
