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
        records = [MHE(judge.model).explain(x, seed=seed) for seed in range(N_SEEDS)]
        spread = torch.stack([record.mask for record in records]).var(0).mean().sqrt()
        error = torch.stack([record.standard_error for record in records]).square().mean().sqrt()
        print(f"{path.name}: reported {error:.3f}, real {spread:.3f}, ratio {error / spread:.2f}")


if __name__ == "__main__":
    main()
