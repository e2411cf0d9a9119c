"""The paper presets of MHE and MHE-pro beside the maps of the authors' code, scored alike."""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from captum_faithful.images import images_in
from captum_mhe import MHE, MHEPro

from .harness import Scores, make_parser, print_paired, print_table, stored_row
from .query_cache import CachedModel
from .resnet import COLUMNS, Judge


def paper(kind: type, model: CachedModel, x: torch.Tensor) -> torch.Tensor:
    return kind(model).attribute(x, preset="paper", seed=0)


def main() -> None:
    arguments = make_parser(__doc__, "reference").parse_args()
    judge, paths = Judge(arguments.cache), list(images_in(arguments.reference / "images"))
    maps = np.load(arguments.reference / "maps.npz")

    def authors(method: str, path: Path) -> Scores:
        stored = torch.from_numpy(maps[f"{method}/{path.name}"])[None]
        return judge(lambda *_: stored, path) | {"queries": 4000}

    scorers = {}
    for name, kind, key in (("MHE", MHE, "mhe"), ("MHE-pro", MHEPro, "mhe_pro")):
        scorers[f"{name} authors"] = partial(authors, key)
        scorers[f"{name} paper"] = partial(judge, partial(paper, kind))
    rows = {
        name: stored_row(arguments, f"mhe-reference/{name}", paths, scorer)
        for name, scorer in scorers.items()
    }
    print_table(rows, COLUMNS)
    for name in ("MHE", "MHE-pro"):
        print_paired(rows, f"{name} paper", f"{name} authors", "ins - del", "PNN", "area")


if __name__ == "__main__":
    main()
