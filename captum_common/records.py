"""What the frozen records that `explain` returns have in common."""

from collections.abc import Sequence

from torch import Tensor

_SHOWN = 4


def brief(values: Tensor) -> str:
    """The first few values, for a repr that fits on a line."""
    shown = [f"{v:.3g}" if isinstance(v, float) else str(v) for v in values[:_SHOWN].tolist()]
    return f"[{', '.join(shown)}{', ...' if len(values) > _SHOWN else ''}]"


def first_to_last(names: Sequence[str]) -> str:
    """A run of layers by its ends, or the one name if there is only one."""
    return " to ".join(dict.fromkeys((names[0], names[-1])))
