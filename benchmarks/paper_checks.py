"""Run the papers' experiments that `evaluate` cannot express.

MHE assumes that confident masks make a better map, and that distant masks keep the confidence
worse. To test that, its proposals are sorted into intervals, and each interval's map is scored.

CoIBA's sanity check compares its map with those of copies of the model that have random layers.
As a control, the map is also compared with one of the trained model under another seed.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import pairwise
from statistics import mean
from typing import NamedTuple

from torch import Tensor, nn

import captum_metrics as metrics
from captum_coiba import CoIBA
from captum_faithful import LoadedModel, load_model, read_dataset
from captum_faithful.datasets import Sample
from captum_faithful.evaluation.planning import shuffled_items
from captum_mhe import MHE

from .comparison import Row, Scores
from .papers import VIT, Scale, make_experiment_parser, results_folder
from .protocol import cached_json, is_selected, load_inputs

# These are the edges of the intervals of a mask's confidence, and of its distance. The distance
# says how far the mask moves the model's output.
CONFIDENCE_EDGES = (0, 0.2, 0.4, 0.6, 0.8, 1)
DISTANCE_EDGES = (0, 0.1, 0.3, 0.5, 0.7, 0.9, 1)
MASK_GRID = (8, 8)  # The masks of MHE's paper preset have so many cells.
# The model is made random from each of these blocks onwards.
CUMULATIVE_BLOCKS = (9, 6, 3, 0)
RANDOMISED_TITLES = tuple(f"random from block {block}" for block in CUMULATIVE_BLOCKS)
OTHER_SEED = "another seed"
# At the full scale, the attention of each of these blocks is also made random alone.
INDEPENDENT_BLOCKS = (10, 8, 6, 4, 2, 0)


class IntervalMap(NamedTuple):
    """This map, (1, 8, 8), is made of the masks whose value lies between `low` and `high`."""

    low: float
    high: float
    heat: Tensor


def main() -> None:
    arguments = make_experiment_parser(__doc__).parse_args()
    for name, row in run_checks(arguments).items():
        titles = set().union(*row.values())
        for title in sorted(titles):
            values = [scores[title] for scores in row.values() if title in scores]
            print(f"{name}, {title}: {mean(values):.3f} ({len(values)} images)")


def run_checks(arguments: argparse.Namespace) -> dict[str, Row]:
    """Return the rows "assumptions" and "sanity", on the first images of `papers`' sample."""
    scale = arguments.scale
    dataset = read_dataset(arguments.data / "imagenet")
    samples = [item.sample for item in shuffled_items(dataset, seed=0, by_label=False)]
    mhe_samples = samples[: 1000 if scale.is_full else 30]
    coiba_samples = samples[: 1000 if scale.is_full else 6]
    # Every randomised copy is calibrated anew, so the small scale takes few images for that.
    calibration_samples = samples[-(1000 if scale.is_full else 16) :]

    # Neither model is loaded unless some image's scores are missing from the cache.
    @cache
    def resnet() -> LoadedModel:
        return load_model(scale.resnet, size=scale.resnet_size)

    @cache
    def sanity_row() -> Row:
        return check_sanity(load_model(VIT), scale, coiba_samples, calibration_samples)

    def assumption_scores(sample: Sample) -> Scores:
        return check_assumptions(resnet(), scale, sample)

    def sanity_scores(sample: Sample) -> Scores:
        return sanity_row()[sample.name]

    return {
        "assumptions": _cached_row("assumptions", mhe_samples, assumption_scores, arguments),
        "sanity": _cached_row("sanity", coiba_samples, sanity_scores, arguments),
    }


def interval_title(metric_name: str, low: float, high: float) -> str:
    return f"{metric_name} {low}-{high}"


def check_assumptions(model: LoadedModel, scale: Scale, sample: Sample) -> Scores:
    """Return the scores of the map of each interval that holds any of MHE's proposals."""
    network = model.module
    image = load_inputs(model, sample)
    explanation = MHE(network).explain(
        image, preset="paper", n_samples=scale.n_samples, seed=0, keep_samples=True
    )
    trace = explanation.samples[0][0]  # There is one image, and MHE has one stage.
    # A proposal is fresh if it differs from its chain's state, and so was shown to the model.
    masks = trace.masks[trace.fresh]
    confidences = trace.log_odds[trace.fresh][:, 0].sigmoid()
    distances = trace.distance[trace.fresh]

    steps = None if scale.is_full else 14
    confidence_metrics = {
        "deletion": partial(metrics.deletion, protocol="mhe", steps=steps),
        "insertion": partial(metrics.insertion, protocol="mhe", steps=steps),
    }
    scores = {}
    for low, high, heat in _interval_maps(masks, confidences, confidences, CONFIDENCE_EDGES):
        for name, metric in confidence_metrics.items():
            scores[interval_title(name, low, high)] = float(metric(network, image, heat))
    for low, high, heat in _interval_maps(masks, confidences, distances, DISTANCE_EDGES):
        scores[interval_title("dis", low, high)] = float(metrics.dis(network, image, heat))
    return scores


def check_sanity(
    model: LoadedModel,
    scale: Scale,
    samples: Sequence[Sample],
    calibration_samples: Sequence[Sample],
) -> Row:
    """Return the SSIM of each image's map with its map under each randomisation, and the control.

    The images go in one batch, since CoIBA is calibrated anew for every randomised copy.
    """

    def calibrated_coiba(network: nn.Module) -> CoIBA:
        batches = (load_inputs(model, sample) for sample in calibration_samples)
        return CoIBA(network).calibrate(batches)

    images = load_inputs(model, *samples)
    options = {"preset": "paper", "n_noise_samples": scale.n_ablation_noise_samples}
    check = partial(metrics.sanity_check, calibrated_coiba, model.module, images, options=options)
    cumulative = check(layers=[f"blocks.{block}" for block in CUMULATIVE_BLOCKS])
    similarities = dict(zip(RANDOMISED_TITLES, cumulative.T, strict=True))
    if scale.is_full:
        attentions = [f"blocks.{block}.attn" for block in INDEPENDENT_BLOCKS]
        independent = check(layers=attentions, mode="independent")
        similarities.update(zip(attentions, independent.T, strict=True))

    explain = partial(calibrated_coiba(model.module).attribute, images, **options)
    similarities[OTHER_SEED] = metrics.ssim(explain(seed=0), explain(seed=1))
    row = {}
    for position, sample in enumerate(samples):
        row[sample.name] = {title: float(ssim[position]) for title, ssim in similarities.items()}
    return row


def _interval_maps(
    masks: Tensor, weights: Tensor, values: Tensor, edges: Sequence[float]
) -> Iterator[IntervalMap]:
    """Sort the masks into intervals by their values, and yield each interval's weighted sum."""
    for low, high in pairwise(edges):
        is_inside = values >= low
        if high != edges[-1]:  # The last interval has no upper limit.
            is_inside &= values < high
        if is_inside.any():
            weighted_sum = weights[is_inside] @ masks[is_inside].to(weights)
            yield IntervalMap(low, high, weighted_sum.view(1, *MASK_GRID))


def _cached_row(
    name: str,
    samples: Sequence[Sample],
    score: Callable[[Sample], Scores],
    arguments: argparse.Namespace,
) -> Row:
    """Return each image's scores, or no images if --rows leaves this check out."""
    if not is_selected(name, arguments):
        return {}
    row = {}
    for sample in samples:
        file = results_folder(arguments, name) / f"{sample.path.name}.json"
        row[sample.name] = cached_json(file, partial(score, sample), arguments.again)
    return row


if __name__ == "__main__":
    main()
