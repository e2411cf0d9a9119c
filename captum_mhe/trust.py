"""This module decides, in one trial, whether a model's gradient can be trusted.

A gradient can lie. If a part of the model is detached, rounded, thresholded or computed in numpy,
then a map made from gradients leaves out whatever that part reads.

So the model is asked about six inputs, with the gradient at each. For a step from one input to
another, the mean of the two gradients predicts the change in the log-odds. The more the two
gradients differ, the more that prediction may miss. A larger miss is a change that the gradient
does not see. Two steps are so short that even a deep network's gradient predicts them closely. Two
hide the whole input, so that they cross the thresholds that a short step would not reach.

A deep network's gradients say nothing about those long steps, so a jump may hide in them. So
the trial also watches the model for operations that jump, such as a comparison.
"""

import copy
import logging
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from captum_common.batch import Batch
from captum_common.question import Question
from captum_common.runner import ModelFunction
from captum_common.score.readings import SPAN_IN_LOG_ODDS, Reading
from captum_common.seeding import make_generator

from .fills import flat_colours

# The trial's inputs are the clean one, the baseline, a second fill, a mixture of those three,
# and two mixtures next to it. The steps lead from the first of these indices to the second.
N_TRIAL_QUERIES = 6
_STARTS = [0, 0, 3, 3]
_ENDS = [1, 2, 4, 5]
_IS_LONG = [True, True, False, False]
# A step may miss by these multiples of the difference between its gradients. On a short step,
# ResNet-18, ViT-B and DETR miss by a third of that at most.
_LONG_ALLOWANCE = 2.0
_SHORT_ALLOWANCE = 0.3
# If a long step's gradients differ by this share of their sizes, they say nothing of what lies
# between them, and the step is not held against the model.
_UNRELATED = 0.25
# The gradients are compared within this many cells per axis.
_CELLS_PER_AXIS = 8
# The mixture holds up to this share of the baseline, and as much of the second fill.
_MIXED_SHARE = 0.25
# A part of the model that makes less than this share of the whole change may go unseen.
_NEGLIGIBLE_SHARE = 0.02
# These functions jump, and so does any other that turns real numbers into booleans or integers.
_ROUNDINGS = {"round", "floor", "ceil", "trunc", "sign", "sgn", "floor_divide", "floordiv"}
# These only guard against numbers that a sound model never computes.
_GUARDS = {"isfinite", "isinf", "isnan"}
# PyTorch warns in these words of a model that it cannot differentiate, which is no fault here.
_NO_GRADIENT_WARNINGS = "(?s).*(autograd kernel was not registered|requires_grad=True to a scalar)"

_NO_GRADIENT = (
    "gradients=True was passed, but the model cannot be differentiated ({error}). Leave gradients "
    "out, so that the model's values alone are used."
)
_MISLEADING_GRADIENT = (
    "gradients=True was passed, but the model's gradient does not predict how its output changes. "
    "A part of it may be detached, rounded or thresholded, and the map would leave that part out. "
    "Leave gradients out, so that the model's values alone are used."
)
_log = logging.getLogger(__name__)


def trusted_examples(question: Question, several_fills: bool, is_required: bool) -> list[bool]:
    """Tell for each example whether the gradients of all its targets can be trusted.

    The question must have read its clean inputs. If gradients are required, a failure is an error.
    Without `several_fills`, the model is shown nothing but the inputs and their baselines.
    """
    columns = range(question.targets.shape[1])
    examples_per_pass = max(question.runner.chunks.size // N_TRIAL_QUERIES, 1)
    verdicts = []
    try:
        with warnings.catch_warnings(), _without_tensor_float(question.batch.device):
            warnings.filterwarnings("ignore", _NO_GRADIENT_WARNINGS)
            for part in question.parts(examples_per_pass):
                by_target = [_predicts_changes(part, column, several_fills) for column in columns]
                verdicts.append(torch.stack(by_target).all(0))
    except Exception as error:
        # A wrapper may reject a tensor that requires a gradient with any kind of error. The model
        # has run without gradients already, and an error with another cause will come again.
        if is_required:
            raise ValueError(_NO_GRADIENT.format(error=str(error).strip())) from error
        _log.info("The model cannot be differentiated, so its values are used: %s", error)
        return [False] * len(question.batch)

    is_trusted: list[bool] = torch.cat(verdicts).tolist()
    if is_required and not all(is_trusted):
        raise ValueError(_MISLEADING_GRADIENT)
    return is_trusted


class _JumpWatch(TorchFunctionMode):
    """This wrapper calls a model, and notes whether it jumps on a value that its input moves."""

    def __init__(self, forward_func: ModelFunction) -> None:
        super().__init__()
        self._forward_func = forward_func
        self.has_seen_jump = False

    def __call__(self, *arguments: Any) -> Any:
        with self:
            return self._forward_func(*arguments)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        # The weights are frozen, so only what depends on the input requires a gradient.
        reads_input = any(isinstance(value, Tensor) and value.requires_grad for value in args)
        if reads_input and isinstance(result, Tensor):
            name = getattr(func, "__name__", "").strip("_")
            is_discrete = not (result.is_floating_point() or result.is_complex())
            only_takes_shape = name.startswith("new_") or name.endswith(("_like", "_as"))
            if name in _ROUNDINGS or (is_discrete and name not in _GUARDS and not only_takes_shape):
                self.has_seen_jump = True
        return result


@contextmanager
def _without_tensor_float(device: torch.device) -> Iterator[None]:
    """Keep a GPU from rounding float32 to ten bits, which would drown the short steps."""
    with ExitStack() as stack:
        if device.type == "cuda":
            cudnn = torch.backends.cudnn
            stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            cudnn.allow_tf32 = False
            torch.set_float32_matmul_precision("highest")
        yield


def _predicts_changes(question: Question, column: int, several_fills: bool) -> Tensor:
    """Tell for each example whether one target's gradients predict every step."""
    rounding = question.interpreter.coarsest_rounding(question.runner)
    # This is the usual length for a finite difference: a shorter one would measure the rounding.
    short_step = math.sqrt(rounding)
    batch = question.batch
    points = _trial_points(batch, short_step, several_fills)
    watch = _JumpWatch(question.runner.forward_func)
    watched = copy.copy(question)
    watched.runner = copy.copy(question.runner)
    watched.runner.forward_func = watch
    reading, gradients = _ask_about(watched, points, column)

    # These tensors lead with (examples, steps).
    steps = points[:, _ENDS] - points[:, _STARTS]
    predicted_at_start = gradients[:, _STARTS] * steps
    predicted_at_end = gradients[:, _ENDS] * steps
    predictions = (predicted_at_start + predicted_at_end).flatten(2).sum(2) / 2
    disagreements = _sizes(predicted_at_end - predicted_at_start, batch)
    total_sizes = _sizes(predicted_at_start, batch) + _sizes(predicted_at_end, batch)
    are_unrelated = disagreements > _UNRELATED * total_sizes
    is_all_zero = (gradients == 0).flatten(1).all(1)
    predictions, disagreements, are_unrelated, is_all_zero = question.checks.read(
        predictions, disagreements, are_unrelated, is_all_zero
    )

    changes = reading.log_odds[:, _ENDS] - reading.log_odds[:, _STARTS]
    is_long = torch.tensor(_IS_LONG)
    step_lengths = torch.where(is_long, 1, short_step)
    allowed_misses = (
        torch.where(is_long, _LONG_ALLOWANCE, _SHORT_ALLOWANCE) * disagreements
        + _NEGLIGIBLE_SHARE * step_lengths * changes.abs().amax(1, keepdim=True)
        + rounding * _largest_outputs(reading, question.unit[:, column])
    )
    # A gradient that is not finite fails here too.
    is_predicted = ((changes - predictions).abs() <= allowed_misses) & allowed_misses.isfinite()
    is_excused = is_long & are_unrelated
    return (is_predicted | is_excused).all(1) & ~is_all_zero & (not watch.has_seen_jump)


def _sizes(changes: Tensor, batch: Batch) -> Tensor:
    """Return the sum over the cells of the size of each cell's change, (examples, steps)."""
    return batch.cell_sums(changes, _CELLS_PER_AXIS).abs().sum(2)


def _trial_points(batch: Batch, short_step: float, several_fills: bool) -> Tensor:
    """Return the trial's inputs, (B, N_TRIAL_QUERIES, C, *size).

    They do not depend on the user's seed, so the verdict is the same in every call.
    """
    inputs = batch.inputs.to(batch.dtype)
    generator = make_generator(0)
    colours = flat_colours(batch, torch.rand(1, inputs.shape[1], generator=generator))
    second_fill = colours if several_fills else (inputs + batch.baselines) / 2

    def towards_fills() -> Tensor:
        # The shares differ from place to place, so that opposite effects do not cancel.
        shares = torch.rand(2, 1, 1, *batch.cell_shape(_CELLS_PER_AXIS), generator=generator)
        to_baseline, to_second = map(batch.from_cells, shares.to(inputs))
        return to_baseline * (batch.baselines - inputs) + to_second * (second_fill - inputs)

    # The short steps are taken from a mixture, since the clean input may lie on the very levels to
    # which a model rounds.
    mixture = inputs + _MIXED_SHARE * towards_fills()
    neighbours = [mixture + short_step * towards_fills() for _ in range(2)]
    return torch.stack([inputs, batch.baselines, second_fill, mixture, *neighbours], 1)


def _ask_about(question: Question, points: Tensor, column: int) -> tuple[Reading, Tensor]:
    """Return one target's reading and gradient, which lead with (examples, points)."""
    shape = points.shape[:2]
    examples = question.batch.examples.repeat_interleave(N_TRIAL_QUERIES)
    columns = torch.full_like(examples, column)
    # The model gets a copy, since it may write into its input.
    reading, gradients = question.read_with_gradient(
        points.flatten(0, 1), lambda _, rows: rows.clone(), examples, columns
    )
    return reading.map(lambda field: field[:, column].view(shape)), gradients.view_as(points)


def _largest_outputs(reading: Reading, unit: Tensor) -> Tensor:
    """Return the size in log-odds of the numbers that the model rounds, (examples, 1)."""
    # A real number's log-odds are on the scale of its span, which may be far below its size.
    sizes = SPAN_IN_LOG_ODDS * reading.native.abs() / unit[:, None]
    return (sizes + reading.log_odds.abs()).amax(1, keepdim=True)
