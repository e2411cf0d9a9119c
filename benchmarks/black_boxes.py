"""Black-box rivals that are not part of the package. Each maps (model, image) to a map (H, W)."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

Model = Callable[[Tensor], Tensor]


def shap_partition(model: Model, x: Tensor, budget: int = 512) -> Tensor:
    """shap's Partition explainer, with the blur of its ImageNet examples (128 of 224 pixels)."""
    import shap

    target, image = int(model(x).argmax()), x[0].permute(1, 2, 0).numpy()

    def confidence(images: np.ndarray) -> np.ndarray:
        batch = torch.from_numpy(images).float().permute(0, 3, 1, 2)
        return model(batch).softmax(1)[:, [target]].numpy()

    width = round(x.shape[-1] * 128 / 224)
    masker = shap.maskers.Image(f"blur({width},{width})", image.shape)
    found = shap.Explainer(confidence, masker)(image[None], max_evals=budget, silent=True)
    return torch.from_numpy(found.values[0].reshape(*x.shape[2:], -1).sum(-1)).float()


def shap_bpt(model: Model, x: Tensor, budget: int = 512) -> Tensor:
    """ShapBPT (Rashid et al., AAAI 2026): Owen values on a tree of the photo's own segments."""
    import shap_bpt

    def confidences(masks: np.ndarray) -> np.ndarray:
        return model(x * torch.from_numpy(np.asarray(masks))[:, None]).softmax(1).numpy()

    pixels = (255 * (x[0] - x.min()) / (x.max() - x.min())).permute(1, 2, 0).byte().contiguous()
    explainer = shap_bpt.Explainer(confidences, pixels.numpy(), num_explained_classes=1)
    values = explainer.explain_instance(budget, method="BPT", batch_size=16, verbose_plot=False)
    return torch.from_numpy(np.asarray(values[0])).float()


def greedy_search(model: Model, x: Tensor, n_segments: int = 50) -> Tensor:
    """Order superpixels as LIMA does (Chen et al., ICLR 2024), in about n ** 2 queries.

    The next is the one that adds the most confidence to those chosen, and takes the most from
    the rest.
    """
    from skimage.segmentation import slic

    ids = torch.from_numpy(slic(x[0].permute(1, 2, 0).numpy(), n_segments, slic_zero=True))
    target, left = int(model(x).argmax()), ids.unique().tolist()
    order = torch.zeros(ids.shape)
    while left:
        masks = torch.stack([(order > 0) | (ids == one) for one in left])[:, None]
        kept, rest = (model(x * m).softmax(1)[:, target] for m in (masks, ~masks))
        rank = len(left)
        order[ids == left.pop(int((kept - rest).argmax()))] = rank
    return order
