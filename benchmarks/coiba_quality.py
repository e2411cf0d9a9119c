"""CoIBA against its paper preset, IBA and IntegratedGradients on ViT-B."""

from functools import cache, partial

from captum.attr import IntegratedGradients
from torch import Tensor

from captum_coiba import IBA, CoIBA

from .harness import SPLITS, make_parser, print_paired, print_table, sample_images, stored_row
from .vit import COLUMNS, Judge, calibrated


def main() -> None:
    parser = make_parser(__doc__, "data")
    parser.add_argument("--split", choices=SPLITS, default="report")
    arguments = parser.parse_args()
    judge, paths = Judge(arguments.cache), sample_images(arguments.data, arguments.split)
    explainer = cache(partial(calibrated, judge.loaded, arguments.data, arguments.cache))

    def bottleneck(kind: type, preset: str, x: Tensor) -> Tensor:
        return explainer(kind).attribute(x, preset=preset, seed=0)

    def integrated_gradients(x: Tensor) -> Tensor:
        target = int(judge.model(x).argmax())
        return IntegratedGradients(judge.logits).attribute(x, target=target, internal_batch_size=5)

    methods = {  # each with its number of images
        "CoIBA": (partial(bottleneck, CoIBA, "fast"), 24),
        "CoIBA, no data": (partial(CoIBA(judge.loaded.module).attribute, seed=0), 24),
        "IBA": (partial(bottleneck, IBA, "fast"), 24),
        "CoIBA paper": (partial(bottleneck, CoIBA, "paper"), 12),
        "IBA paper": (partial(bottleneck, IBA, "paper"), 12),
        "IntegratedGradients": (integrated_gradients, 6),
    }
    rows = {
        name: stored_row(arguments, f"coiba/{name}", paths[:n_images], partial(judge, method))
        for name, (method, n_images) in methods.items()
    }
    for n_images in sorted({n_images for _, n_images in methods.values()}, reverse=True):
        print_table(rows, COLUMNS, [path.name for path in paths[:n_images]])
    for rival in list(rows)[1:]:
        print_paired(rows, "CoIBA", rival, "ins - del")
    print_paired(rows, "CoIBA, no data", "CoIBA paper", "ins - del")


if __name__ == "__main__":
    main()
