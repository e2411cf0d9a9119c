"""What every black-box method does: run a sampler, and hand its samples to an estimator."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from tqdm.auto import tqdm

from captum_common.forward import Forward
from captum_common.readings import Reading, joined
from captum_common.seeding import example_seeds, make_generator

from .samplers.oracle import Oracle
from .samples import Estimate, Samples

NO_SIGNAL = (
    "The target's score is the same under every mask, so there is no signal and the map is zero. "
    "Check that the model reads its input, that the input differs from the baseline, and that "
    "the scores are not saturated probabilities (return logits instead)."
)


class Run(NamedTuple):
    method: str
    budget: int  # of queries per example
    seed: int | None
    show_progress: bool


def sample(
    forward: Forward,
    clean: Reading,
    samplers: Sequence[Callable[[Oracle], list[Samples]]],
    per_round: int,
    run: Run,
    blank: Reading | None = None,
) -> Iterator[tuple[Forward, list[Samples]]]:
    """Parts of the batch, each with its stages. There is one sampler for all examples, or one each.

    A part has as many examples as fill a forward pass with a round of `per_round` masks each.
    """
    seeds = example_seeds(run.seed, len(forward.images))
    size = max(forward.batch_size // per_round, 1) if len(samplers) == 1 else 1
    forward.try_channels_last()
    total = run.budget * len(forward.images)
    with tqdm(total=total, desc=run.method, unit="query", disable=not run.show_progress) as bar:
        for part in forward.parts(size):
            generators = [make_generator(seeds[place]) for place in part.places]
            known = clean.at(part.places), blank and blank.at(part.places)
            oracle = Oracle(part, *known, generators, bar.update)
            yield part, samplers[part.places[0] % len(samplers)](oracle)
            bar.update(run.budget * part.places.stop - bar.n)


def estimate(
    forward: Forward,
    stages: Sequence[Samples],
    estimator: Callable[[Sequence[Samples]], Estimate],
    column: int = 0,
    reads: str = "log_odds",
) -> Iterator[Estimate | None]:
    """For each example in turn. None if masking had no effect: a map would be of rounding noise."""
    for example in range(len(forward.images)):
        own = [stage.of(example, column) for stage in stages]
        reading = joined([stage.reading for stage in own])
        found = estimator(own) if len(own[-1].masks) and not reading.is_flat(reads) else None
        for doubt in (NO_SIGNAL,) if found is None else found.doubts:
            forward.note(doubt, forward.examples == example)
        yield found


def plain_maps(
    forward: Forward,
    target: Any,
    sampler: Callable[[Oracle], list[Samples]],
    estimator: Callable[[Sequence[Samples]], Estimate],
    shape: Sequence[int],
    run: Run,
    reads: str = "log_odds",
) -> Tensor:
    """(B, 1, *shape), with no diagnostics and no fit, from a sampler that has one round."""
    maps = forward.baselines.new_zeros(len(forward.images), 1, *shape)
    with forward:
        for part, stages in sample(
            forward, forward.read_clean([target]), [sampler], run.budget, run
        ):
            for example, found in enumerate(estimate(part, stages, estimator, reads=reads)):
                maps[part.places[example]] = 0 if found is None else found.maps[0]
    return maps
