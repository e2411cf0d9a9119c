"""CoIBA's paper preset beside the maps of the authors' method."""

from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from scipy.stats import spearmanr

from captum_faithful.images import images_in

from .harness import Scores, load, make_parser, print_paired, print_table, stored_row
from .vit import COLUMNS, Judge, calibrated


def main() -> None:
    arguments = make_parser(__doc__, "data", "reference").parse_args()
    judge, paths = Judge(arguments.cache), list(images_in(arguments.reference / "images"))
    explainer = cache(partial(calibrated, judge.loaded, arguments.data, arguments.cache))
    maps = np.load(arguments.reference / "maps.npz")

    def score(preset: str | None, path: Path) -> Scores:
        theirs = bits = torch.from_numpy(maps[f"coiba/{path.name}"])[None]
        if preset:
            x = load(judge.loaded, path)
            bits = explainer().attribute(x, preset=preset, resolution="layer", seed=0)
        correlation = spearmanr(bits.flatten(), theirs.flatten()).statistic
        return judge(lambda _: bits, path) | {"rank correlation": correlation}

    presets = {"authors": None, "CoIBA paper": "paper"}
    rows = {
        name: stored_row(arguments, f"coiba-reference/{name}", paths, partial(score, preset))
        for name, preset in presets.items()
    }
    print_table(rows, (*COLUMNS, "rank correlation"))
    for name in list(rows)[1:]:
        print_paired(rows, name, "authors", "ins - del")


if __name__ == "__main__":
    main()
