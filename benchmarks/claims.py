"""Judge the papers' main claims by the results of `papers` and `paper_checks`, and print tables.

A claim consists of one or more comparisons, each of which is a paired difference over the images.
It holds if the 95% interval of every comparison supports it. It does not hold if the interval of
any comparison contradicts it, and otherwise it is undecided.
"""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from captum_faithful import Results, read_results
from captum_faithful.reporting.tables import estimate

from .comparison import Curves, Row, column, print_cells, print_heading
from .paper_checks import (
    CONFIDENCE_EDGES,
    DISTANCE_EDGES,
    OTHER_SEED,
    RANDOMISED_TITLES,
    interval_title,
    run_checks,
)
from .papers import (
    CLAIMS_EXPERIMENTS,
    COIBA,
    HIGH_BETAS,
    IBA,
    OTHER_SITES,
    Scale,
    make_experiment_parser,
    results_folder,
)

SMALL_DIFFERENCE = 0.05  # Two methods are alike if they differ by less than this.
FEWEST_IMAGES = 5  # A comparison on fewer images neither supports nor contradicts a claim.
# The paper's "high-confident" images begin at this confidence in the true class.
HIGH_CONFIDENCE = 0.6
RANKING = "insertion minus deletion"
LOCALISATION = "energy_pointing_game"
BOTTLENECK_CONFIDENCE = "bottleneck_confidence"


class Claim(NamedTuple):
    """A claim has each image's difference under the name of each comparison.

    It says that the mean of each comparison is positive, or with `claims_likeness` that it is
    smaller in size than `SMALL_DIFFERENCE`.
    """

    text: str
    comparisons: Mapping[str, np.ndarray]
    claims_likeness: bool = False

    def verdict(self) -> str:
        supports = [self._support(differences) for differences in self.comparisons.values()]
        if min(supports) > 0:
            return "holds"
        if min(supports) < 0:
            return "does not hold"
        return "undecided"

    def _support(self, differences: np.ndarray) -> int:
        """Return 1 if the whole interval is as claimed, -1 if none of it is, and otherwise 0."""
        mean, margin, n_images = estimate(differences)
        slack = SMALL_DIFFERENCE - abs(mean) if self.claims_likeness else mean
        if n_images < FEWEST_IMAGES or abs(slack) <= margin:
            return 0
        return int(np.sign(slack))


class Outcome(NamedTuple):
    """An outcome is one experiment's results, with the curves that they were scored by."""

    results: Results
    curves: Curves

    def values(self, method: str, quantity: str) -> np.ndarray:
        """Return for each image a metric's score, `RANKING` or `BOTTLENECK_CONFIDENCE`."""
        if quantity == RANKING:
            return self.curves.columns(self.results, method)["ins - del"]
        if quantity == BOTTLENECK_CONFIDENCE:
            return self.results.diagnostics(method)[quantity]
        return self.results.scores(method, quantity)

    def leads(self, method: str, rivals: Sequence[str], quantity: str) -> dict[str, np.ndarray]:
        """Return, by rival, how much higher the quantity is for the method on each image."""
        own_values = self.values(method, quantity)
        return {rival: own_values - self.values(rival, quantity) for rival in rivals}


def main() -> None:
    arguments = make_experiment_parser(__doc__).parse_args()
    scale = arguments.scale
    mhe, coiba, sites, betas = (_read_outcome(name, arguments) for name in CLAIMS_EXPERIMENTS)
    checks = run_checks(arguments)
    claims = [
        *mhe_against_rivals(mhe, scale),
        *mhe_assumptions(checks["assumptions"]),
        *coiba_against_rivals(coiba, scale),
        *coiba_ablations(sites, betas, scale),
        coiba_sanity(checks["sanity"]),
    ]
    for claim in claims:
        print(f"\n{claim.text}: {claim.verdict()}")
        for name, differences in claim.comparisons.items():
            mean, margin, n_images = estimate(differences)
            print(f"    {name}: {mean:+.3f} ± {margin:.3f} on {n_images} images")
    print_means(mhe, ["dis", "area", "pnn", RANKING, LOCALISATION])
    print_means(coiba, [*scale.coiba_curves, RANKING])
    print_means(sites, [RANKING])
    print_means(betas, [BOTTLENECK_CONFIDENCE])


def print_means(outcome: Outcome, quantities: Sequence[str]) -> None:
    print()
    print_heading(quantities)
    for method in outcome.results.methods:
        means = [np.nanmean(outcome.values(method, quantity)) for quantity in quantities]
        print_cells([method, *(f"{mean:.3f}" for mean in means)])


def mhe_against_rivals(outcome: Outcome, scale: Scale) -> Iterator[Claim]:
    mhe = scale.mhe()
    mhe_e = scale.mhe("mhe-e")
    mhe_pro = scale.mhe("mhe-pro")
    rivals = [scale.rise, *scale.cams]

    # A lower dis is better.
    excess_dis = outcome.leads(mhe, rivals, "dis")
    yield Claim(
        "MHE keeps the confidence better than RISE and the CAMs",
        {rival: -excess for rival, excess in excess_dis.items()},
    )
    yield Claim("MHE-pro has the best PNN", outcome.leads(mhe_pro, [mhe, mhe_e, *rivals], "pnn"))
    yield Claim(
        "MHE-e ranks pixels as RISE does",
        outcome.leads(mhe_e, [scale.rise], RANKING),
        claims_likeness=True,
    )
    mean_of_cams = np.mean([outcome.values(cam, LOCALISATION) for cam in scale.cams], axis=0)
    family = [mhe, mhe_e, mhe_pro]
    yield Claim(
        "The CAMs localise better than the MHE family",
        {method: mean_of_cams - outcome.values(method, LOCALISATION) for method in family},
    )


def mhe_assumptions(row: Row) -> Iterator[Claim]:
    insertion_rise = _rise_over_intervals(row, "insertion", CONFIDENCE_EDGES)
    deletion_rise = _rise_over_intervals(row, "deletion", CONFIDENCE_EDGES)
    yield Claim(
        "Masks with a high confidence rank pixels better",
        {"the most confident masks against the least": insertion_rise - deletion_rise},
    )
    dis_rise = _rise_over_intervals(row, "dis", DISTANCE_EDGES)
    yield Claim(
        "Masks that move the prediction little keep the confidence better",
        {"the nearest masks against the furthest": dis_rise},
    )


def coiba_against_rivals(outcome: Outcome, scale: Scale) -> Iterator[Claim]:
    over_iba = outcome.leads(COIBA, [IBA], RANKING)
    over_attention = outcome.leads(COIBA, scale.attention_methods, RANKING)
    yield Claim("CoIBA ranks pixels better than IBA", over_iba)
    yield Claim("CoIBA ranks pixels better than the attention methods", over_attention)
    is_uncertain = outcome.results.confidences < HIGH_CONFIDENCE
    yield Claim(
        "CoIBA also leads on uncertain images",
        {rival: leads[is_uncertain] for rival, leads in (over_iba | over_attention).items()},
    )


def coiba_ablations(sites: Outcome, betas: Outcome, scale: Scale) -> Iterator[Claim]:
    default = scale.ablated_coiba()
    other_sites = [scale.ablated_coiba(site=site) for site in OTHER_SITES]
    yield Claim("The best site is before attention", sites.leads(default, other_sites, RANKING))

    half_of_default = betas.values(default, BOTTLENECK_CONFIDENCE) / 2
    shortfalls = {}
    for beta in HIGH_BETAS:
        confidences = betas.values(scale.ablated_coiba(beta=beta), BOTTLENECK_CONFIDENCE)
        shortfalls[f"beta {beta}"] = half_of_default - confidences
    yield Claim("A high beta takes more than half of the confidence away", shortfalls)


def coiba_sanity(row: Row) -> Claim:
    """Return the claim that random weights change the map by more than another seed does."""
    control = column(row, OTHER_SEED)
    comparisons = {title: control - column(row, title) for title in RANDOMISED_TITLES}
    return Claim("CoIBA passes the sanity check", comparisons)


def _read_outcome(experiment_name: str, arguments: argparse.Namespace) -> Outcome:
    scale = arguments.scale
    curves = scale.mhe_curves if experiment_name.startswith("mhe") else scale.coiba_curves
    return Outcome(read_results(results_folder(arguments, experiment_name)), curves)


def _rise_over_intervals(row: Row, metric_name: str, edges: Sequence[float]) -> np.ndarray:
    """Return each image's score in the highest interval that it has masks in, minus the lowest's.

    That is NaN for an image whose masks all lie in one interval.
    """
    titles = [interval_title(metric_name, low, high) for low, high in pairwise(edges)]
    scores_by_image = np.stack([column(row, title) for title in titles], axis=1)
    rises = []
    for scores in scores_by_image:
        defined = scores[~np.isnan(scores)]
        rises.append(defined[-1] - defined[0] if len(defined) > 1 else np.nan)
    return np.array(rises)


if __name__ == "__main__":
    main()
