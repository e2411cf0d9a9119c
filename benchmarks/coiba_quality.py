"""CoIBA against the default of release 0.1, LeGrad and FullGrad+, on ViT-B."""

import io
from argparse import Namespace
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.stats import spearmanr
from torch import Tensor

import captum_metrics as metrics
from captum_coiba import CoIBA
from captum_coiba.baselines import FullGradPlus, LeGrad
from captum_common.storage import write_atomically
from captum_faithful import read_dataset, read_image

from .harness import (
    SPLITS,
    Scores,
    load,
    make_parser,
    print_paired,
    print_table,
    sample_images,
    stored_row,
)
from .vit import COLUMNS, Judge, ReleasedCoIBA, calibrated, load_siglip

N_IMAGES, N_FEW, N_ON_SHEET = 40, 12, 24
_PAIRED = ("ins - del", "gain", "in box")


class Bench:
    """Makes each map once, and scores it."""

    def __init__(self, arguments: Namespace) -> None:
        siglip = load_siglip(arguments.data) if arguments.siglip else None
        self.judge = Judge(arguments.cache, siglip, arguments.bfloat16)
        self._folder = arguments.cache / "coiba-maps"
        self._samples = {s.path.name: s for s in read_dataset(arguments.data / "imagenet").samples}
        model = self.judge.loaded
        with_photos = partial(calibrated, model, arguments.data, arguments.cache)
        makers: dict[str, Callable[[], Any]] = {
            "CoIBA": partial(CoIBA, model.module),
            "CoIBA 0.1": partial(ReleasedCoIBA, model.module),
            "LeGrad": partial(LeGrad, model.module),
            "FullGrad+": partial(FullGradPlus, model.module),
            "CoIBA, bfloat16": partial(CoIBA, model.module, dtype="bfloat16"),
            "CoIBA, 32 photos": with_photos,
            "CoIBA 0.1, 32 photos": partial(with_photos, ReleasedCoIBA),
        }
        self.explainer = cache(lambda name: makers[name]())
        self.names = list(makers)

    def map(self, name: str, path: Path, seed: int = 0) -> Tensor:
        file = self._folder / name / f"{path.stem}-{seed}.npy"
        if not file.exists():
            found = self.explainer(name).attribute(load(self.judge.loaded, path), seed=seed)
            np.save(buffer := io.BytesIO(), found.sum(1, keepdim=True))
            write_atomically(file, buffer.getvalue())
        return torch.from_numpy(np.load(file))

    def quality(self, name: str, path: Path) -> Scores:
        maps, x = self.map(name, path), load(self.judge.loaded, path)
        gain = float(metrics.relevance_gain(self.judge.model, x, maps, steps=4))
        scores = self.judge(lambda _: maps, path, steps=7)
        return scores | {"gain": gain, "in box": self._top_fifth_in_box(maps[0, 0], path)}

    def _top_fifth_in_box(self, values: Tensor, path: Path) -> float:
        width, height = read_image(path, upright=False).size
        top = values.flatten().topk(values.numel() // 5).indices
        y, x = ((i + 0.5) / len(values) for i in torch.unravel_index(top, values.shape))
        inside = [
            (box.x0 <= x * width)
            & (x * width < box.x1)
            & (box.y0 <= y * height)
            & (y * height < box.y1)
            for box in self._samples[path.name].annotation().boxes
        ]
        return float(torch.stack(inside).any(0).float().mean())

    def stability(self, name: str, paths: list[Path]) -> Callable[[Path], Scores]:
        @cache
        def contrasts() -> Tensor:
            x = torch.cat([load(self.judge.loaded, path) for path in paths])
            classes = self.judge.model(x).argmax(1)
            return metrics.class_contrast(self.explainer(name).attribute, x, classes, seed=0)

        def scores(path: Path) -> Scores:
            seeds = spearmanr(*(self.map(name, path, seed).flatten() for seed in (0, 1)))
            return {"seeds": seeds.statistic, "contrast": float(contrasts()[paths.index(path)])}

        return scores

    def draw_sheet(self, paths: list[Path], file: Path) -> None:
        figure = Figure(figsize=(12, 9), layout="constrained")
        for (photo, heat), path in zip(figure.subplots(6, 8).reshape(-1, 2), paths, strict=True):
            photo.imshow(load(self.judge.loaded, path)[0].permute(1, 2, 0) / 2 + 0.5)
            heat.imshow(self.map("CoIBA", path)[0, 0], cmap="inferno", vmin=0)
        for axis in figure.axes:
            axis.set_axis_off()
        figure.savefig(file, dpi=110)


def main() -> None:
    parser = make_parser(__doc__, "data")
    parser.add_argument("--split", choices=SPLITS, default="report")
    parser.add_argument("--sheet", type=Path, help="draw the first maps into this PNG file")
    parser.add_argument("--siglip", action="store_true", help="on its image tower, zero-shot")
    parser.add_argument("--bfloat16", action="store_true", help="for scoring the maps")
    arguments = parser.parse_args()
    paths = sample_images(arguments.data, arguments.split)[
        : N_FEW if arguments.siglip else N_IMAGES
    ]
    if arguments.siglip:
        arguments.cache /= "siglip"
    bench = Bench(arguments)
    few, rows, stable = paths[:N_FEW], {}, {}
    for name in bench.names:
        own = few if "," in name else paths
        rows[name] = stored_row(arguments, f"coiba/{name}", own, partial(bench.quality, name))
    for name in bench.names[:2]:
        stable[name] = stored_row(arguments, f"coiba-seeds/{name}", few, bench.stability(name, few))
    print_table(rows, (*COLUMNS, "gain", "in box"))
    print_table(stable, ("seeds", "contrast"))
    for rival in bench.names[1:]:
        print_paired(rows, "CoIBA", rival, *_PAIRED)
    print_paired(rows, "CoIBA 0.1", "CoIBA 0.1, 32 photos", *_PAIRED)
    print_paired(stable, *bench.names[:2], "seeds", "contrast")
    if arguments.sheet:
        bench.draw_sheet(paths[:N_ON_SHEET], arguments.sheet)


if __name__ == "__main__":
    main()
