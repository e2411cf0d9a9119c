"""Each claim of the papers' supplements against our results: the tables of docs/claims.md."""

import argparse
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from captum_faithful import read_results

from .harness import column
from .paper_checks import CONFIDENCES, DISTANCES, check_rows
from .papers import CAMS, TRANSFORMER_RIVALS, Size, experiment_parser, results_folder
from .verdicts import Claim, Scores


def mhe_ablations(s: Scores, size: Size) -> Iterator[Claim]:
    base, tight, loose = size.mhe(), size.mhe(epsilon=0.05), size.mhe(epsilon=0.5)
    short, long = (size.mhe(n_samples=n) for n in ((1000, 8000) if size.full else (250, 2000)))
    dice, independent = size.mhe(distance="dice"), size.mhe(proposal="random")
    epsilons = "epsilon 0.5 less 0.05"
    yield Claim(
        "Fig. 1a",
        "A larger epsilon ranks pixels better",
        f"Gain, {epsilons}",
        s.lead(loose, tight, "gain"),
    )
    yield Claim(
        "Fig. 1a", "It keeps the confidence worse", f"dis, {epsilons}", s.lead(loose, tight, "dis")
    )
    yield Claim(
        "Fig. 1a", "It lowers PNN", "PNN, epsilon 0.05 less 0.5", s.lead(tight, loose, "pnn")
    )
    yield Claim(
        "Fig. 1b",
        "More rounds rank pixels better",
        "Gain, the most less the fewest",
        s.lead(long, short, "gain"),
    )
    yield Claim(
        "Fig. 1b",
        "dis is stable from 1000 rounds",
        "dis, the most less the default",
        s.lead(long, base, "dis"),
        True,
    )
    yield Claim(
        "Fig. 1c",
        "The norm hardly matters",
        "Gain, L4 less L2",
        s.lead(base, size.mhe(distance="l2"), "gain"),
        True,
    )
    yield Claim("Fig. 1c", "Dice is worse", "Gain, L4 less Dice", s.lead(base, dice, "gain"))
    yield Claim(
        "Fig. 1d",
        "Flipping cells is accepted more often",
        "Acceptance, less random masks'",
        s.lead(base, independent, "acceptance_rate"),
    )
    yield Claim(
        "Fig. 1d",
        "It ranks pixels better",
        "Gain, less random masks'",
        s.lead(base, independent, "gain"),
    )


def mhe_thresholds(s: Scores, size: Size) -> Iterator[Claim]:
    every = s.results.methods
    terms = {
        a: np.nanmean([s.results.parts(m, f"pnn:a={a}")[1] for m in every], 0) for a in (0.2, 0.8)
    }
    fall = terms[0.2] - terms[0.8]
    yield Claim(
        "Fig. 1e",
        "PNN falls as a rises",
        "All methods, a = 0.2 less 0.8",
        s(every, "pnn:a=0.2") - s(every, "pnn:a=0.8"),
    )
    yield Claim(
        "Fig. 1f",
        "b hardly matters",
        "All methods, b = 0.05 less 0.2",
        s(every, "pnn:b=0.05") - s(every, "pnn:b=0.2"),
        True,
    )
    yield Claim("Fig. 2a", "P_dec falls as a rises", "All methods, a = 0.2 less 0.8", fall[:, 0])
    yield Claim("Fig. 2b", "So does N_inc", "All methods, a = 0.2 less 0.8", fall[:, 1])


def mhe_table(s: Scores, size: Size, source: str) -> Iterator[Claim]:
    mhe, supporting, pro = (size.mhe(name) for name in ("mhe", "mhe-e", "mhe-pro"))
    cams = [name for name in CAMS if name in s.results.methods]
    yield Claim(source, "RISE ranks pixels better than MHE", "Gain", s.lead(size.rise, mhe, "gain"))
    yield Claim(source, "So does MHE-e", "Gain", s.lead(supporting, mhe, "gain"))
    yield Claim(
        source,
        "CAMs localise better than the MHE family",
        "Energy pointing game",
        s.lead(cams, [mhe, supporting, pro], "energy_pointing_game"),
    )
    yield Claim(
        source,
        "MHE-pro has a higher PNN than RISE and CAMs",
        "PNN",
        s.lead(pro, [size.rise, *cams], "pnn"),
    )
    yield Claim(source, "And than MHE", "PNN", s.lead(pro, mhe, "pnn"))
    yield Claim(
        source,
        "CAMs have a higher P_dec than the family",
        "P_dec",
        s.lead(cams, [mhe, supporting, pro], "p_dec"),
    )
    yield Claim(
        source,
        "MHE keeps the confidence better than RISE and CAMs",
        "Their dis less its",
        s.lead([size.rise, *cams], mhe, "dis"),
    )
    yield Claim(
        source,
        "MHE-e drops less of it than MHE",
        "Average drop, MHE's less its",
        s.lead(mhe, supporting, "average_drop"),
    )


def coiba_table(s: Scores, size: Size, source: str) -> Iterator[Claim]:
    ours, iba = size.coiba(), size.coiba("iba")
    for name, rival in {"iba": iba, **{name: name for name in TRANSFORMER_RIVALS}}.items():
        yield Claim(
            source, f"CoIBA ranks pixels better than `{name}`", "Gain", s.lead(ours, rival, "gain")
        )
    rivals, hard = [iba, *TRANSFORMER_RIVALS], s.results.confidences < 0.8
    yield Claim(
        "Fig. A",
        "It also leads on uncertain images",
        "Gain less the rivals', confidence under 0.8",
        s.lead(ours, rivals, "gain")[hard],
    )
    if "ehr" in s.results.metrics:
        yield Claim(
            "Table F", "It localises better", "EHR less the rivals'", s.lead(ours, rivals, "ehr")
        )


def coiba_ablations(s: Scores, size: Size) -> Iterator[Claim]:
    base = size.coiba()
    rows = (
        ("Table B", "Starting at block 4 beats starting at 8", {"first_block": 8}),
        ("Table B", "Going on to the last block beats stopping early", {"last_block": 5}),
        ("Table C", "Before attention beats before the MLP", {"site": "mlp"}),
        ("Table C", "And beats the block's output", {"site": "block"}),
        ("Table G", "Beta 1 ranks pixels better than 0.1", {"beta": 0.1}),
    )
    for source, text, options in rows:
        yield Claim(source, text, "Gain", s.lead(base, size.coiba(**options), "gain"))
    yield Claim(
        "Table B",
        "Starting at block 2 is about the same",
        "Gain",
        s.lead(base, size.coiba(first_block=2), "gain"),
        True,
    )
    through = "Confidence through the bottleneck"
    yield Claim(
        "Table G",
        "Beta 1 keeps the class",
        f"{through}, less 0.5",
        s(base, "bottleneck_confidence") - 0.5,
    )
    for beta in (10, 100):
        yield Claim(
            "Table G",
            f"Beta {beta} loses it",
            "0.5 less that confidence",
            0.5 - s(size.coiba(beta=beta), "bottleneck_confidence"),
        )


def coiba_sensitivity(s: Scores, size: Size) -> Iterator[Claim]:
    def mean_above_1000(method: str) -> np.ndarray:
        levels, values = s.results.parts(method, size.sensitivity_n)
        return values[:, np.array(levels) > 1000].mean(1)

    ours, *rivals = map(mean_above_1000, s.results.methods)
    yield Claim(
        "Fig. C",
        "Its sensitivity-n is higher above 1000 pixels",
        "Less the rivals'",
        ours - np.mean(rivals, 0),
    )


def other_checks(arguments: argparse.Namespace) -> Iterator[Claim]:
    rows = check_rows(arguments)

    def extremes(metric: str, edges: Sequence[float]) -> np.ndarray:
        """The last interval that an image has masks in, less the first."""
        keys = (f"{metric} {low}-{high}" for low, high in pairwise(edges))
        table = np.array([column(rows["assumptions"], key) for key in keys]).T
        known = (values[~np.isnan(values)] for values in table)
        return np.array([values[-1] - values[0] if len(values) > 1 else np.nan for values in known])

    gain = extremes("insertion", CONFIDENCES) - extremes("deletion", CONFIDENCES)
    measure = "the highest interval less the lowest"
    yield Claim("MHE, Table 2", "Confident masks rank pixels better", f"Gain, {measure}", gain)
    yield Claim(
        "MHE, Table 2",
        "Their map drops less confidence",
        "Average drop, the lowest less the highest",
        -extremes("average_drop", CONFIDENCES),
    )
    yield Claim(
        "MHE, Table 3",
        "Distant masks keep the confidence worse",
        f"dis, {measure}",
        extremes("dis", DISTANCES),
    )
    sanity = rows["sanity"]
    keys = list(next(iter(sanity.values())))
    for kind, text in (
        ("from block", "CoIBA's map changes when the later blocks are random"),
        ("attention", "And when one attention is"),
    ):
        similarity = np.mean([column(sanity, key) for key in keys if key.startswith(kind)], axis=0)
        yield Claim("CoIBA, Fig. D", text, "0.9 less the mean SSIM", 0.9 - similarity)


def main() -> None:
    arguments = experiment_parser(__doc__, "data").parse_args()
    size = Size(arguments.full)
    tables = (
        ("mhe-ablations", mhe_ablations),
        ("mhe-imagenet", mhe_thresholds),
        ("mhe-imagenet", partial(mhe_table, source="Tables 4-7")),
        ("mhe-cub", partial(mhe_table, source="Tables 8-12")),
        ("mhe-voc", partial(mhe_table, source="Tables 13-17")),
        ("coiba-imagenet", partial(coiba_table, source="Table E")),
        ("coiba-imagenet-a", partial(coiba_table, source="Table E")),
        ("coiba-imagenet-r", partial(coiba_table, source="Table E")),
        ("coiba-ablations", coiba_ablations),
        ("coiba-sensitivity-n", coiba_sensitivity),
    )
    for name, claims in tables:
        if (folder := results_folder(arguments, name)).is_dir():
            curves = size.mhe_curves if name.startswith("mhe") else size.coiba_curves
            print(f"\n{name}", *claims(Scores(read_results(folder), curves), size), sep="\n")
    print("\npaper_checks", *other_checks(arguments), sep="\n")


if __name__ == "__main__":
    main()
