"""What every black-box method does: run a sampler, and hand its samples to an estimator."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from tqdm.auto import tqdm

from captum_common.question import Question
from captum_common.score.readings import Reading, joined
from captum_common.seeding import example_seeds, make_generator
from captum_common.warnings import NoSignalWarning

from .samplers.oracle import Oracle
from .samples import Estimate, Estimator, Samples, one_by_one

_SAMPLES_AT_ONCE = 8192
NO_SIGNAL = NoSignalWarning(
    "The target's score is the same under every mask, so there is no signal and the map is zero: "
    "the model would say this without any image. "
    "Check that the model reads its input, that the input differs from the baseline, and that "
    "the scores are not saturated probabilities (return logits instead)."
)


class Run(NamedTuple):
    method: str
    budget: int  # of queries per example
    seed: int | None
    show_progress: bool


def sample(
    question: Question,
    clean: Reading,
    samplers: Sequence[Callable[[Oracle], list[Samples]]],
    per_round: int,
    run: Run,
    blank: Reading | None = None,
) -> Iterator[tuple[Question, list[Samples]]]:
    """Parts of the batch, each with its stages. There is one sampler for all examples, or one each.

    A part fills a forward pass with a round of `per_round` masks each, and is larger as long as
    its samples take little memory.
    """
    seeds = example_seeds(run.seed, len(question.images))
    size = max(question.batch_size // per_round, _SAMPLES_AT_ONCE // run.budget, 1)
    total = run.budget * len(question.images)
    with tqdm(total=total, desc=run.method, unit="query", disable=not run.show_progress) as bar:
        for part in question.parts(size if len(samplers) == 1 else 1):
            generators = [make_generator(seeds[place]) for place in part.places]
            known = clean.at(part.places), blank and blank.at(part.places)
            oracle = Oracle(part, *known, generators, bar.update)
            yield part, samplers[part.places[0] % len(samplers)](oracle)
            bar.update(run.budget * part.places.stop - bar.n)


def estimate(
    question: Question,
    stages: Sequence[Samples],
    estimator: Estimator,
    column: int = 0,
    reads: str = "log_odds",
) -> list[Estimate | None]:
    """For each example. None if masking had no effect: a map would be of rounding noise."""
    stages, examples = [stage.of_target(column) for stage in stages], range(len(question.images))
    moved = [one for one in examples if _has_signal([s.queries_of(one) for s in stages], reads)]
    if len(moved) < len(examples):
        stages = [stage.of(moved) for stage in stages]
    found = dict(zip(moved, estimator(stages) if moved else (), strict=True))
    for example in examples:
        for doubt in found[example].doubts if example in found else (NO_SIGNAL,):
            question.note(doubt, question.examples == example)
    return [found.get(example) for example in examples]


def _has_signal(stages: Sequence[Samples], reads: str) -> bool:
    reading = joined([stage.reading for stage in stages])
    return len(stages[-1].masks) > 0 and not reading.is_flat(reads).tolist()


def plain_maps(
    question: Question,
    target: Any,
    sampler: Callable[[Oracle], list[Samples]],
    estimator: Callable[[Sequence[Samples]], Estimate],
    shape: Sequence[int],
    run: Run,
    reads: str = "log_odds",
) -> Tensor:
    """(B, 1, *shape), with no diagnostics and no fit, from a sampler that has one round."""
    maps = question.baselines.new_zeros(len(question.images), 1, *shape)
    with question:
        clean = question.read_clean([target])
        for part, stages in sample(question, clean, [sampler], run.budget, run):
            for example, found in enumerate(
                estimate(part, stages, one_by_one(estimator), 0, reads)
            ):
                maps[part.places[example]] = 0 if found is None else found.maps[0]
    return maps
