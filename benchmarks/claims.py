"""Judge each claim of the papers' supplements by our results, and print the manual's tables.

A claim says that a paired difference is positive, or that it is small. It "held" or "did not hold"
if the whole 95% interval says so, and otherwise it "cannot be told". A source such as "Fig. 1a" is
in the supplement of the paper that makes the claim.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from captum_faithful import Results, read_results
from captum_faithful.reporting.tables import estimate

from .comparison import Curves, Row, column, print_cells
from .paper_checks import CONFIDENCE_EDGES, DISTANCE_EDGES, interval_title, run_checks
from .papers import CAMS, TRANSFORMER_RIVALS, Scale, make_experiment_parser, results_folder

SMALL_DIFFERENCE = 0.05  # A difference of less than this counts as no effect.
FEWEST_IMAGES = 4  # With fewer, there is no verdict.

Methods = str | Sequence[str]  # Several methods stand for their mean.


class Claim(NamedTuple):
    """A claim is a row of a table. Its `differences` hold the `measure` for each image."""

    source: str
    text: str
    measure: str
    differences: np.ndarray
    claims_no_effect: bool = False

    def verdict(self) -> str:
        mean, margin, n_images = estimate(self.differences)
        if self.claims_no_effect:
            is_confirmed = abs(mean) + margin < SMALL_DIFFERENCE
            is_refuted = abs(mean) - margin > SMALL_DIFFERENCE
        else:
            is_confirmed = mean > margin
            is_refuted = mean < -margin
        if n_images < FEWEST_IMAGES or not (is_confirmed or is_refuted):
            return "cannot be told"
        return "**held**" if is_confirmed else "**did not hold**"

    def cells(self) -> list[object]:
        mean, margin, n_images = estimate(self.differences)
        figure = f"{mean:+.3f} ± {margin:.3f}" if n_images > 1 else "too few images"
        return [self.source, self.text, self.measure, figure, n_images, self.verdict()]


class Outcome(NamedTuple):
    """An outcome is one experiment's results, with the curves that they were scored by."""

    results: Results
    curves: Curves

    def values(self, methods: Methods, quantity: str) -> np.ndarray:
        """Return a quantity for each image: a metric, a term of PNN, a diagnostic, or "gain".

        The gain is insertion minus deletion.
        """
        if not isinstance(methods, str):
            return np.nanmean([self.values(method, quantity) for method in methods], axis=0)
        method = methods
        if quantity == "gain":
            return self.curves.columns(self.results, method)["ins - del"]
        if quantity in ("p_dec", "n_inc", "n_mid"):
            names, terms = self.results.parts(method, "pnn")
            return terms[:, names.index(quantity)]
        if quantity in ("acceptance_rate", "bottleneck_confidence"):
            return self.results.diagnostics(method)[quantity]
        return self.results.scores(method, quantity)

    def lead(self, first: Methods, second: Methods, quantity: str) -> np.ndarray:
        """Return, for each image, how much higher the quantity is for `first` than for `second`."""
        return self.values(first, quantity) - self.values(second, quantity)


def main() -> None:
    arguments = make_experiment_parser(__doc__).parse_args()
    scale = arguments.scale
    tables = (
        ("mhe-ablations", mhe_ablations),
        ("mhe-imagenet", pnn_thresholds),
        ("mhe-imagenet", partial(mhe_against_rivals, source="Tables 4-7")),
        ("mhe-cub", partial(mhe_against_rivals, source="Tables 8-12")),
        ("mhe-voc", partial(mhe_against_rivals, source="Tables 13-17")),
        ("coiba-imagenet", coiba_against_rivals),
        ("coiba-imagenet-a", coiba_against_rivals),
        ("coiba-imagenet-r", coiba_against_rivals),
        ("coiba-ablations", coiba_ablations),
        ("coiba-sensitivity-n", coiba_sensitivity),
    )
    for experiment_name, make_claims in tables:
        folder = results_folder(arguments, experiment_name)
        if folder.is_dir():
            curves = scale.mhe_curves if experiment_name.startswith("mhe") else scale.coiba_curves
            outcome = Outcome(read_results(folder), curves)
            print_claims(experiment_name, make_claims(outcome, scale))
    checks = run_checks(arguments)
    claims = [*mhe_assumptions(checks["assumptions"]), *coiba_sanity(checks["sanity"])]
    print_claims("paper_checks", claims)


def print_claims(heading: str, claims: Iterable[Claim]) -> None:
    print(f"\n{heading}")
    for claim in claims:
        print_cells(claim.cells())


def mhe_ablations(outcome: Outcome, scale: Scale) -> Iterator[Claim]:
    lead = outcome.lead
    default = scale.mhe()

    strict = scale.mhe(epsilon=0.05)
    lenient = scale.mhe(epsilon=0.5)
    yield Claim(
        "Fig. 1a",
        "A larger epsilon ranks pixels better",
        "Gain, epsilon 0.5 less 0.05",
        lead(lenient, strict, "gain"),
    )
    yield Claim(
        "Fig. 1a",
        "It keeps the confidence worse",
        "dis, epsilon 0.5 less 0.05",
        lead(lenient, strict, "dis"),
    )
    yield Claim(
        "Fig. 1a", "It lowers PNN", "PNN, epsilon 0.05 less 0.5", lead(strict, lenient, "pnn")
    )

    shortest = scale.mhe(n_samples=min(scale.mhe_ablations["n_samples"]))
    longest = scale.mhe(n_samples=max(scale.mhe_ablations["n_samples"]))
    yield Claim(
        "Fig. 1b",
        "More rounds rank pixels better",
        "Gain, the most less the fewest",
        lead(longest, shortest, "gain"),
    )
    yield Claim(
        "Fig. 1b",
        "dis is stable from 1000 rounds",
        "dis, the most less the default",
        lead(longest, default, "dis"),
        claims_no_effect=True,
    )

    yield Claim(
        "Fig. 1c",
        "The norm hardly matters",
        "Gain, L4 less L2",
        lead(default, scale.mhe(distance="l2"), "gain"),
        claims_no_effect=True,
    )
    dice = scale.mhe(distance="dice")
    yield Claim("Fig. 1c", "Dice is worse", "Gain, L4 less Dice", lead(default, dice, "gain"))

    random_masks = scale.mhe(proposal="random")
    yield Claim(
        "Fig. 1d",
        "Flipping cells is accepted more often",
        "Acceptance, less random masks'",
        lead(default, random_masks, "acceptance_rate"),
    )
    yield Claim(
        "Fig. 1d",
        "It ranks pixels better",
        "Gain, less random masks'",
        lead(default, random_masks, "gain"),
    )


def pnn_thresholds(outcome: Outcome, scale: Scale) -> Iterator[Claim]:
    """Yield the claims about PNN's two thresholds, a and b."""
    results = outcome.results

    def mean_pnn(threshold: str) -> np.ndarray:
        return outcome.values(results.methods, f"pnn:{threshold}")

    def mean_terms(threshold: str) -> np.ndarray:
        terms = [results.parts(method, f"pnn:{threshold}")[1] for method in results.methods]
        return np.nanmean(terms, axis=0)

    measure = "All methods, a = 0.2 less 0.8"
    yield Claim("Fig. 1e", "PNN falls as a rises", measure, mean_pnn("a=0.2") - mean_pnn("a=0.8"))
    yield Claim(
        "Fig. 1f",
        "b hardly matters",
        "All methods, b = 0.05 less 0.2",
        mean_pnn("b=0.05") - mean_pnn("b=0.2"),
        claims_no_effect=True,
    )
    p_dec_fall, n_inc_fall, _ = (mean_terms("a=0.2") - mean_terms("a=0.8")).T
    yield Claim("Fig. 2a", "P_dec falls as a rises", measure, p_dec_fall)
    yield Claim("Fig. 2b", "So does N_inc", measure, n_inc_fall)


def mhe_against_rivals(outcome: Outcome, scale: Scale, source: str) -> Iterator[Claim]:
    lead = outcome.lead
    mhe = scale.mhe()
    mhe_e = scale.mhe("mhe-e")
    mhe_pro = scale.mhe("mhe-pro")
    family = [mhe, mhe_e, mhe_pro]
    cams = [name for name in CAMS if name in outcome.results.methods]
    rivals = [scale.rise, *cams]
    yield Claim(source, "RISE ranks pixels better than MHE", "Gain", lead(scale.rise, mhe, "gain"))
    yield Claim(source, "So does MHE-e", "Gain", lead(mhe_e, mhe, "gain"))
    yield Claim(
        source,
        "CAMs localise better than the MHE family",
        "Energy pointing game",
        lead(cams, family, "energy_pointing_game"),
    )
    yield Claim(
        source, "MHE-pro has a higher PNN than RISE and CAMs", "PNN", lead(mhe_pro, rivals, "pnn")
    )
    yield Claim(source, "And than MHE", "PNN", lead(mhe_pro, mhe, "pnn"))
    yield Claim(
        source, "CAMs have a higher P_dec than the family", "P_dec", lead(cams, family, "p_dec")
    )
    yield Claim(
        source,
        "MHE keeps the confidence better than RISE and CAMs",
        "Their dis less its",
        lead(rivals, mhe, "dis"),
    )
    yield Claim(
        source,
        "MHE-e drops less of it than MHE",
        "Average drop, MHE's less its",
        lead(mhe, mhe_e, "average_drop"),
    )


def mhe_assumptions(row: Row) -> Iterator[Claim]:
    insertion_rise = _rise_over_intervals(row, "insertion", CONFIDENCE_EDGES)
    deletion_rise = _rise_over_intervals(row, "deletion", CONFIDENCE_EDGES)
    yield Claim(
        "MHE, Table 2",
        "Confident masks rank pixels better",
        "Gain, the highest interval less the lowest",
        insertion_rise - deletion_rise,
    )
    yield Claim(
        "MHE, Table 2",
        "Their map drops less confidence",
        "Average drop, the lowest less the highest",
        -_rise_over_intervals(row, "average_drop", CONFIDENCE_EDGES),
    )
    yield Claim(
        "MHE, Table 3",
        "Distant masks keep the confidence worse",
        "dis, the highest interval less the lowest",
        _rise_over_intervals(row, "dis", DISTANCE_EDGES),
    )


def coiba_against_rivals(outcome: Outcome, scale: Scale) -> Iterator[Claim]:
    lead = outcome.lead
    coiba = scale.coiba()
    rivals = [scale.coiba("iba"), *TRANSFORMER_RIVALS]
    for rival in rivals:
        name = rival.partition(":")[0]
        text = f"CoIBA ranks pixels better than `{name}`"
        yield Claim("Table E", text, "Gain", lead(coiba, rival, "gain"))
    is_uncertain = outcome.results.confidences < 0.8
    yield Claim(
        "Fig. A",
        "It also leads on uncertain images",
        "Gain less the rivals', confidence under 0.8",
        lead(coiba, rivals, "gain")[is_uncertain],
    )
    if "ehr" in outcome.results.metrics:
        yield Claim(
            "Table F", "It localises better", "EHR less the rivals'", lead(coiba, rivals, "ehr")
        )


def coiba_ablations(outcome: Outcome, scale: Scale) -> Iterator[Claim]:
    def lead_over(**options: object) -> np.ndarray:
        """Return the default's lead in gain over the variant with these options."""
        return outcome.lead(scale.coiba(), scale.coiba(**options), "gain")

    def confidence(**options: object) -> np.ndarray:
        return outcome.values(scale.coiba(**options), "bottleneck_confidence")

    yield Claim(
        "Table B", "Starting at block 4 beats starting at 8", "Gain", lead_over(first_block=8)
    )
    yield Claim(
        "Table B",
        "Going on to the last block beats stopping early",
        "Gain",
        lead_over(last_block=5),
    )
    yield Claim("Table C", "Before attention beats before the MLP", "Gain", lead_over(site="mlp"))
    yield Claim("Table C", "And beats the block's output", "Gain", lead_over(site="block"))
    yield Claim("Table G", "Beta 1 ranks pixels better than 0.1", "Gain", lead_over(beta=0.1))
    yield Claim(
        "Table B",
        "Starting at block 2 is about the same",
        "Gain",
        lead_over(first_block=2),
        claims_no_effect=True,
    )
    yield Claim(
        "Table G",
        "Beta 1 keeps the class",
        "Confidence through the bottleneck, less 0.5",
        confidence() - 0.5,
    )
    for beta in (10, 100):
        shortfall = 0.5 - confidence(beta=beta)
        yield Claim("Table G", f"Beta {beta} loses it", "0.5 less that confidence", shortfall)


def coiba_sensitivity(outcome: Outcome, scale: Scale) -> Iterator[Claim]:
    def mean_above_1000(method: str) -> np.ndarray:
        n_pixels, sensitivities = outcome.results.parts(method, scale.sensitivity_n)
        return sensitivities[:, np.array(n_pixels) > 1000].mean(1)

    coiba, *rivals = outcome.results.methods
    rivals_mean = np.mean([mean_above_1000(rival) for rival in rivals], axis=0)
    yield Claim(
        "Fig. C",
        "Its sensitivity-n is higher above 1000 pixels",
        "Less the rivals'",
        mean_above_1000(coiba) - rivals_mean,
    )


def coiba_sanity(row: Row) -> Iterator[Claim]:
    first_image_scores = next(iter(row.values()))
    texts = {
        "from block": "CoIBA's map changes when the later blocks are random",
        "attention": "And when one attention is",
    }
    for prefix, text in texts.items():
        titles = [title for title in first_image_scores if title.startswith(prefix)]
        similarity = np.mean([column(row, title) for title in titles], axis=0)
        yield Claim("CoIBA, Fig. D", text, "0.9 less the mean SSIM", 0.9 - similarity)


def _rise_over_intervals(row: Row, metric_name: str, edges: Sequence[float]) -> np.ndarray:
    """Return each image's score in the highest interval that it has masks in, less the lowest's.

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
