"""Score the maps that `mhe_maps` has stored: tables with paired errors, and quality by queries."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.stats import spearmanr

import captum_metrics as metrics
from captum_faithful.methods.reference import RandomMap

from .harness import Row, Scores, column, load, print_paired, print_table, stored_row
from .mhe_maps import N_COSTLY, Network, parse

FILLS = ("baseline", "blur", "colours")
CONTROLS = {
    "random": lambda x: RandomMap(abs).attribute(x, seed=0),
    "centre": metrics.centre,
    "edges": metrics.edges,
    "everything": metrics.everything,
}
PAIRS = [("MHE", "MHE 0.1"), ("MHE-e 128", "MHE-e paper")]
PAIRS += [("MHE-e 2048", "MHE-e"), ("MHE-pro", "MHE")]
RIVALS = ("MHE-e 0.1", "GradCAM", "RISE", "shap Partition", "ShapBPT", "Greedy search", "centre")


def score(network: Network, folder: Path, path: Path) -> Scores:
    x = load(network.loaded, path)
    if folder.name in CONTROLS:
        queries, maps = 0, CONTROLS[folder.name](x)
    else:
        stored = np.load(folder / f"{path.stem}.npz")
        queries, maps = stored["queries"], torch.from_numpy(stored["map"])[None]
    parts = metrics.relevance_gain_parts(network, x, maps, steps=8)[0]
    dis = metrics.dis(network, x, maps)
    scores = {"queries": queries, "gain": parts.mean(), **dict(zip(FILLS, parts, strict=True))}
    scores |= {"PNN": metrics.pnn(network, x, maps), "area": metrics.area(maps)}
    scores |= {"dis": dis, "within 0.02": dis <= 0.02}
    return {key: float(value) for key, value in scores.items()}


def print_stability(folder: Path, name: str, paths: list[Path]) -> None:
    """Two seeds: their rank correlation, and the reported error against their real spread."""
    files = [[folder / n / f"{path.stem}.npz" for n in (name, f"{name}, seed 1")] for path in paths]
    pairs = [[np.load(file) for file in both] for both in files if all(f.exists() for f in both)]
    if not pairs:
        return
    agreement = [spearmanr(a["map"].ravel(), b["map"].ravel()).statistic for a, b in pairs]
    spread = np.mean([(a["map"] - b["map"]) ** 2 / 2 for a, b in pairs]) ** 0.5
    reported = np.mean([one["standard_error"] ** 2 for both in pairs for one in both]) ** 0.5
    print(
        f"{name}: two seeds agree by {np.mean(agreement):.3f} +- "
        f"{np.std(agreement, ddof=1) / len(pairs) ** 0.5:.3f}, and the standard error is "
        f"{reported / spread:.2f} times their spread ({len(pairs)} images)"
    )


def draw(rows: Mapping[str, Row], images: list[str], path: Path) -> None:
    series: dict[str, list[Row]] = {}
    for name, row in rows.items():
        if row.keys() >= set(images) and "0.1" not in name and name not in CONTROLS:
            series.setdefault(name.rstrip(" 0123456789"), []).append(row)
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axis = figure.subplots()
    for (name, points), marker in zip(series.items(), "os^vDPX*<>", strict=False):
        means = sorted([column(r, k, images).mean() for k in ("queries", "gain")] for r in points)
        if name == "GradCAM":
            axis.axhline(means[0][1], color="grey", linestyle="--", label="GradCAM (gradients)")
        else:
            axis.plot(*zip(*means, strict=True), marker=marker, label=name)
    axis.set(xscale="log", xlabel="queries per image", ylabel="relevance gain (higher is better)")
    axis.set_xticks(ticks := [128, 256, 512, 1024, 2048, 4096], ticks)
    axis.minorticks_off()
    axis.grid(alpha=0.3)
    figure.legend(loc="outside right center")
    axis.set_title(f"ResNet-18, {len(images)} ImageNet validation images")
    figure.savefig(path, dpi=100)


def main() -> None:
    arguments = parse(__doc__, chart={"type": Path, "help": "write the chart to this PNG file"})
    folder, paths, rows = arguments.folder, arguments.paths, {}
    for name in sorted(f.name for f in folder.iterdir() if "seed" not in f.name) + list(CONTROLS):
        have = [p for p in paths if name in CONTROLS or (folder / name / f"{p.stem}.npz").exists()]
        scorer = partial(score, arguments.network, folder / name)
        rows[name] = stored_row(arguments, f"scores-{folder.name}/{name}", have, scorer)
    keys = ("queries", "gain", *FILLS, "PNN", "dis", "within 0.02", "area")
    for count in dict.fromkeys((len(paths), min(N_COSTLY, len(paths)))):
        print_table(rows, keys, images := [path.name for path in paths[:count]])
    for one, other in [("MHE-e", rival) for rival in RIVALS] + PAIRS:
        print_paired(rows, one, other, "gain", "colours")
    print_paired(rows, "MHE", "MHE 0.1", "area")
    for name in ("MHE-e", "MHE"):
        print_stability(folder, name, paths)
    if arguments.chart:
        draw(rows, images, arguments.chart)


if __name__ == "__main__":
    main()
