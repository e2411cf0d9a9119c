"""This module holds what every black-box method does: run a sampler, and then an estimator.

A *sampler* chooses masks and collects the model's answers, each a `Reading`, in one or more
*stages*. An *estimator* turns them into a map. `samples.py` defines what passes between the two.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from captum.attr import PerturbationAttribution
from torch import Tensor
from tqdm.auto import tqdm

from captum_common.arguments import Call, DType, check_dtype, single
from captum_common.axes import InputAxes, check_input_axes
from captum_common.explainer import DropIn, ignore_multiply_by_inputs, refuses_call_options
from captum_common.model_state import models_behind
from captum_common.question import Question
from captum_common.runner import ModelFunction
from captum_common.score.classes import Output, check_output
from captum_common.score.readings import Reading, joined
from captum_common.seeding import example_seeds, make_generator
from captum_common.warnings import NoSignalWarning

from .samples import Estimate, Estimator, ExampleEstimator, Oracle, Sampler, Samples, one_by_one

# Examples are sampled in groups with up to this many masks in all, or more to fill a forward pass.
_MASKS_IN_MEMORY = 8192
_NO_SIGNAL = NoSignalWarning(
    "The target's score is the same under every mask, so there is no signal and the map is zero: "
    "the model would say this without any image. "
    "Check that the model reads its input, that the input differs from the baseline, and that "
    "the scores are not saturated probabilities (return logits instead)."
)


class SamplingJob(NamedTuple):
    """A job says how an example is sampled.

    Attributes:
        sampler: The function that chooses the masks.
        budget: The most masks that it asks about for one example.
        round_size: How many masks of one example it asks about at once.
    """

    sampler: Sampler
    budget: int
    round_size: int


class BlackBoxExplainer(DropIn, PerturbationAttribution):
    """This is the base of the explainers that only ever call a model, and never look inside it."""

    @refuses_call_options
    def __init__(
        self,
        forward_func: ModelFunction,
        output: Output = "auto",
        *,
        input_axes: InputAxes = None,
        dtype: DType = None,
        multiply_by_inputs: bool = False,
    ) -> None:
        """The arguments are those of `MHE`."""
        if not callable(forward_func):
            remedy = " Pass its .module." if hasattr(forward_func, "module") else ""
            raise TypeError(f"forward_func must be callable, not {forward_func!r}.{remedy}")
        super().__init__(forward_func)
        ignore_multiply_by_inputs(self.get_name(), multiply_by_inputs)
        self.output = check_output(output, models_behind(forward_func))
        self.input_axes = check_input_axes(input_axes)
        self.dtype = check_dtype(dtype)

    def _question(self, call: Call) -> Question:
        """Check the inputs of a call, and pair them with the model. This does not run it yet."""
        return Question(
            self.forward_func,
            call,
            output=self.output,
            input_axes=single(self.input_axes, "input_axes"),
            dtype=self.dtype,
            many_masks=True,
        )

    def _plain_maps(
        self,
        question: Question,
        call: Call,
        sampler: Sampler,
        estimator: ExampleEstimator,
        *,
        budget: int,
        shape: Sequence[int],
        reads_native: bool = False,
    ) -> Tensor:
        """Run a method whose sampler asks about all its masks at once, with no diagnostics.

        Args:
            question: The result of `_question`.
            call: The call from which it was made.
            sampler: The function that chooses the masks.
            estimator: The function from one example's samples to its map.
            budget: The number of masks per example.
            shape: The spatial shape of the estimator's maps.
            reads_native: Whether the estimator uses the model's raw output (`Reading.native`), and
                not the log-odds.

        Returns:
            The maps, (B, 1, *shape). An example on which masking has no effect gets zeros.
        """
        maps = question.batch.baselines.new_zeros(len(question.batch), 1, *shape)
        jobs = [SamplingJob(sampler, budget, round_size=budget)] * len(question.batch)
        with question:
            clean = question.read_clean([call.target])
            for part, stages in sample_parts(question, call, self.get_name(), jobs, clean):
                estimates = estimate_part(
                    part, stages, one_by_one(estimator), reads_native=reads_native
                )
                for position, estimate in zip(part.runner.positions, estimates, strict=True):
                    if estimate is not None:
                        maps[position] = estimate.maps[0]
        return maps


def sample_parts(
    question: Question,
    call: Call,
    method: str,
    jobs: Sequence[SamplingJob],
    clean: Reading,
    blank: Reading | None = None,
) -> Iterator[tuple[Question, list[Samples]]]:
    """Sample the batch a few examples at a time, and yield each such *part* with its stages.

    Args:
        question: The model and the batch, inside their `with` block.
        call: The source of the seed, and of the wish for a progress bar.
        method: The name on the progress bar.
        jobs: A job for each example. Only neighbours with the same job share a part.
        clean: The reading of the unmasked inputs.
        blank: The reading of the baselines alone.
    """
    seeds = example_seeds(call.seed, len(jobs))
    budgets = [job.budget for job in jobs]
    progress = tqdm(total=sum(budgets), desc=method, unit="query", disable=not call.show_progress)
    with progress:
        for part in _parts(question, jobs):
            positions = part.runner.positions
            oracle = Oracle(
                part,
                clean.at(positions),
                None if blank is None else blank.at(positions),
                generators=[make_generator(seeds[position]) for position in positions],
                count_queries=progress.update,
            )
            yield part, jobs[positions.start].sampler(oracle)
            # A sampler may not use its whole budget, so the bar is moved to the end of this part.
            progress.update(sum(budgets[: positions.stop]) - progress.n)


def _parts(question: Question, jobs: Sequence[SamplingJob]) -> Iterator[Question]:
    start = 0
    for job, neighbours in groupby(jobs):
        stop = start + len(list(neighbours))
        yield from question.part(slice(start, stop)).parts(_examples_per_part(question, job))
        start = stop


def _examples_per_part(question: Question, job: SamplingJob) -> int:
    """Return how many examples fill a forward pass, or more if `_MASKS_IN_MEMORY` allows."""
    to_fill_a_pass = question.runner.chunks.size // job.round_size
    return max(to_fill_a_pass, _MASKS_IN_MEMORY // job.budget, 1)


def estimate_part(
    part: Question,
    stages: Sequence[Samples],
    estimator: Estimator,
    column: int = 0,
    reads_native: bool = False,
) -> list[Estimate | None]:
    """Return each example's estimate for one target, and note its warnings.

    `column` is the target's index on the last axis of the readings. An example on which masking had
    no effect gets None, since its map would show only rounding noise.
    """
    stages = [stage.for_target(column) for stage in stages]
    examples = range(len(part.batch))
    with_signal = [example for example in examples if _has_signal(stages, example, reads_native)]
    estimates: dict[int, Estimate] = {}
    if with_signal:
        if len(with_signal) < len(examples):
            stages = [stage.select(with_signal) for stage in stages]
        estimates = dict(zip(with_signal, estimator(stages), strict=True))

    for example in examples:
        doubts = estimates[example].doubts if example in estimates else (_NO_SIGNAL,)
        for doubt in doubts:
            part.note(doubt, part.batch.examples == example)
    return [estimates.get(example) for example in examples]


def _has_signal(stages: Sequence[Samples], example: int, reads_native: bool) -> bool:
    """Tell whether the model's answers for this example differ from mask to mask."""
    example_stages = [stage.queries_of(example) for stage in stages]
    if len(example_stages[-1].masks) == 0:
        return False
    reading = joined([stage.reading for stage in example_stages])
    return not reading.is_flat(reads_native).tolist()
