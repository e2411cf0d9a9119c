"""The MHE family against RISE, Sobol, Occlusion and KernelShap: tables, and quality by queries."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from captum.attr import KernelShap
from matplotlib.figure import Figure
from torch import Tensor

from captum_faithful.methods.reference import Occlusion, RandomMap
from captum_mhe import MHE, MHEe, MHEPro
from captum_mhe.baselines import RISE, Sobol

from .harness import (
    SPLITS,
    Row,
    column,
    make_parser,
    print_paired,
    print_table,
    sample_images,
    stored_row,
)
from .resnet import COLUMNS, FIT_COLUMNS, Judge, Method, Ours

N_COSTLY = 12  # images for the rows of thousands of queries, and for the chart


def occlusion(model: Any, x: Tensor) -> Tensor:
    return Occlusion(model).attribute(x, target=int(model(x).argmax()))


def kernel_shap(model: Any, x: Tensor) -> Tensor:
    """On MHE's grid and budget, since Captum's default of 25 samples cannot fit 64 cells."""
    torch.manual_seed(0)
    cells = torch.arange(64).view(1, 1, 8, 8).repeat_interleave(28, 2).repeat_interleave(28, 3)
    options = {"n_samples": 511, "target": int(model(x).argmax()), "perturbations_per_eval": 8}
    return KernelShap(model).attribute(x, feature_mask=cells, **options)


CHEAP: dict[str, Method] = {
    "MHE": Ours(MHE),
    "MHE-e": Ours(MHEe),
    "MHE-pro": Ours(MHEPro),
    "MHE 200": Ours(MHE, n_samples=200),
    "Occlusion": occlusion,
    "KernelShap": kernel_shap,
    "Random": Ours(RandomMap),
}
COSTLY: dict[str, Method] = {
    "MHE paper": Ours(MHE, preset="paper"),
    "RISE": Ours(RISE),
    "Sobol": Ours(Sobol),
}
CHART_ONLY: dict[str, Method] = {
    "MHE 100": Ours(MHE, n_samples=100),
    **{f"MHE-e {n}": Ours(MHEe, n_samples=n) for n in (100, 200)},
    **{f"RISE {n}": Ours(RISE, n_samples=n) for n in (200, 512, 1024)},
}


def draw(rows: Mapping[str, Row], images: list[str], path: Path) -> None:
    series: dict[str, list[Row]] = {}
    for name, row in rows.items():
        if row and name != "Random":
            series.setdefault(name.rstrip(" 0123456789"), []).append(row)
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axis, key in zip(figure.subplots(1, 2), ("ins - del", "PNN"), strict=True):
        for (name, points), marker in zip(series.items(), "os^vDPX*", strict=False):
            means = [[column(row, k, images).mean() for k in ("queries", key)] for row in points]
            axis.plot(*zip(*sorted(means), strict=True), marker=marker, label=name)
        axis.set(xscale="log", xlabel="queries per image", ylabel=f"{key} (higher is better)")
        axis.set_xticks([100, 200, 500, 1000, 2000, 4000], [100, 200, 500, 1000, 2000, 4000])
        axis.grid(alpha=0.3)
    figure.legend(*axis.get_legend_handles_labels(), loc="outside right center")
    figure.suptitle(f"ResNet-18, {len(images)} ImageNet validation images")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = make_parser(__doc__, "data")
    parser.add_argument("--split", choices=SPLITS, default="report")
    parser.add_argument("--chart", type=Path, help="write the chart to this PNG file")
    arguments = parser.parse_args()
    judge, paths = Judge(arguments.cache), sample_images(arguments.data, arguments.split)
    rows = {}
    for name, method in (CHEAP | COSTLY | CHART_ONLY).items():
        chosen = paths if name in CHEAP else paths[:N_COSTLY]
        rows[name] = stored_row(arguments, f"mhe/{name}", chosen, partial(judge, method))

    tabled = {name: rows[name] for name in CHEAP | COSTLY}
    for images in ([path.name for path in chosen] for chosen in (paths, paths[:N_COSTLY])):
        print_table(tabled, COLUMNS + FIT_COLUMNS, images)
    print_table(tabled, ("acceptance_rate", "effective_sample_size", "chain_agreement"))
    print_paired(rows, "MHE", "MHE paper", "ins - del", "PNN", "area")
    print_paired(rows, "MHE 200", "MHE paper", "ins - del")
    print_paired(rows, "MHE-e", "RISE", "insertion", "deletion")
    for rival in tabled.keys() - {"MHE-pro"}:
        print_paired(rows, "MHE-pro", rival, "PNN")
    if arguments.chart:
        draw(rows, images, arguments.chart)


if __name__ == "__main__":
    main()
