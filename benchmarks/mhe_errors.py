"""MHE's reported standard error against the real spread of its maps over seeds, on ResNet-18."""

import torch

from captum_mhe import MHE

from .harness import load, make_parser, sample_images
from .resnet import Judge

N_IMAGES, N_SEEDS = 3, 4


def main() -> None:
    arguments = make_parser(__doc__, "data").parse_args()
    judge = Judge(arguments.cache)
    for path in sample_images(arguments.data, "report")[:N_IMAGES]:
        x = load(judge.loaded, path)
        for fit in (False, True):
            records = [MHE(judge.model).explain(x, fit=fit, seed=seed) for seed in range(N_SEEDS)]
            spread = torch.stack([record.mask for record in records]).var(0).mean().sqrt()
            error = torch.stack([r.standard_error for r in records]).square().mean().sqrt()
            print(f"{path.name}, fit={fit}: {error:.3f} reported, {error / spread:.2f} of the real")


if __name__ == "__main__":
    main()
