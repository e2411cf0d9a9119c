"""PNN (MHE paper): are a map's high, middle and low bands positive, negative and neutral?"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from captum_common.explainer import Call
from captum_common.layout import Axes
from captum_common.maps import Sign, per_map, soft_map
from captum_common.precision import DType
from captum_common.scores import Output

from ._inputs import Judge, MetricInputs, metric_inputs
from ._maps import nan_where_constant


class PNNParts(NamedTuple):
    """What zeroing each band of S does to the confidence."""

    p_dec: Tensor
    """The drop without the band S >= a. Higher is better."""
    n_inc: Tensor
    """The rise without the band b <= S < a. Higher is better."""
    n_mid: Tensor
    """The absolute change without the band S < b. Lower is better."""

    @property
    def pnn(self) -> Tensor:
        return (self.p_dec + self.n_inc - self.n_mid + 3) / 5


def pnn(
    forward_func: Callable[..., Any],
    inputs: Any,
    attributions: Any,
    baselines: Any = None,
    additional_forward_args: Any = None,
    target: Any = None,
    *,
    a: float = 0.5,
    b: float = 0.1,
    output: Output = "auto",
    sign: Sign = "positive",
    max_examples_per_batch: int | None = None,
    input_axes: Axes = None,
    dtype: DType = None,
) -> Tensor:
    """(P_dec + N_inc - N_mid + 3) / 5, in [0, 1], (B,). Higher is better.

    `a` and `b` are the edges of the bands in `PNNParts`. The other arguments are those of `dis`.
    For a value, the terms are shares of the range that masking covers.
    """
    judge = Judge(forward_func, output, input_axes, dtype, max_examples_per_batch)
    call = Call(inputs, baselines, target, additional_forward_args)
    return _parts_at(judge, call, attributions, a, b, sign).pnn


def pnn_parts(
    forward_func: Callable[..., Any],
    inputs: Any,
    attributions: Any,
    baselines: Any = None,
    additional_forward_args: Any = None,
    target: Any = None,
    *,
    a: float = 0.5,
    b: float = 0.1,
    output: Output = "auto",
    sign: Sign = "positive",
    max_examples_per_batch: int | None = None,
    input_axes: Axes = None,
    dtype: DType = None,
) -> PNNParts:
    """The three terms of `pnn`, each (B,)."""
    judge = Judge(forward_func, output, input_axes, dtype, max_examples_per_batch)
    call = Call(inputs, baselines, target, additional_forward_args)
    return _parts_at(judge, call, attributions, a, b, sign)


def pnn_sweep(
    forward_func: Callable[..., Any],
    inputs: Any,
    attributions: Any,
    baselines: Any = None,
    additional_forward_args: Any = None,
    target: Any = None,
    *,
    a: Sequence[float] = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9),
    b: Sequence[float] = (0.1,),
    output: Output = "auto",
    sign: Sign = "positive",
    max_examples_per_batch: int | None = None,
    input_axes: Axes = None,
    dtype: DType = None,
) -> PNNParts:
    """The terms of `pnn` for every pair of thresholds, each (B, len(a), len(b))."""
    judge = Judge(forward_func, output, input_axes, dtype, max_examples_per_batch)
    call = Call(inputs, baselines, target, additional_forward_args)
    with metric_inputs(judge, call, attributions) as given:
        parts = _parts(given, [(high, low) for high in a for low in b], sign)
    return PNNParts(*(part.view(-1, len(a), len(b)) for part in parts))


def _parts_at(
    judge: Judge, call: Call, attributions: Any, a: float, b: float, sign: Sign
) -> PNNParts:
    with metric_inputs(judge, call, attributions) as given:
        return PNNParts(*(part[:, 0] for part in _parts(given, [(a, b)], sign)))


def _parts(given: MetricInputs, thresholds: list[tuple[float, float]], sign: Sign) -> PNNParts:
    if not thresholds or not all(0 <= b <= a <= 1 for a, b in thresholds):
        raise ValueError(f"The thresholds need 0 <= b <= a <= 1, but (a, b) are {thresholds}.")
    soft = soft_map(given.maps, sign)
    wanted = [[(a, torch.inf), (b, a), (0.0, b)] for a, b in thresholds]
    bands, where = torch.tensor(wanted, dtype=soft.dtype).view(-1, 2).unique(True, True, dim=0)

    def without_band(examples: Tensor, variants: Tensor) -> Tensor:
        maps = soft[examples]
        low, high = (per_map(edge.to(maps.device), maps) for edge in bands[variants].T)
        return maps * ((maps < low) | (maps >= high))

    rise = given.read_masked(len(bands), without_band).value - given.clean.value[:, None]
    rise = rise / given.forward.unit[:, None]
    high, middle, low = nan_where_constant(rise, soft)[:, where.view(-1, 3)].unbind(-1)
    return PNNParts(p_dec=-high, n_inc=middle, n_mid=low.abs())
