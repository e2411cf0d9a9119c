"""These rivals of MHE need only a model's output, and are not part of the package.

Each takes a function from images to logits and one image, (1, C, H, W), and returns a map (H, W) of
the predicted class. Each imports its library itself, so that the others run without that library.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

Model = Callable[[Tensor], Tensor]

N_QUERIES = 512  # MHE has the same budget.
N_SUPERPIXELS = 50


def shap_partition(model: Model, image: Tensor) -> Tensor:
    """Run shap's Partition explainer, with the blur of its ImageNet examples: 128 of 224 pixels."""
    import shap

    target = int(model(image).argmax())
    channels_last = image[0].permute(1, 2, 0).numpy()
    height, width, _ = channels_last.shape

    def confidence(masked_images: np.ndarray) -> np.ndarray:
        batch = torch.from_numpy(masked_images).float().permute(0, 3, 1, 2)
        return model(batch).softmax(1)[:, [target]].numpy()

    blur_width = round(width * 128 / 224)
    masker = shap.maskers.Image(f"blur({blur_width},{blur_width})", channels_last.shape)
    explainer = shap.Explainer(confidence, masker)
    explanation = explainer(channels_last[None], max_evals=N_QUERIES, silent=True)
    values = explanation.values[0].reshape(height, width, -1)
    return torch.from_numpy(values.sum(-1)).float()


def shap_bpt(model: Model, image: Tensor) -> Tensor:
    """Run ShapBPT (Rashid et al., AAAI 2026): Owen values on a tree of the photo's segments."""
    import shap_bpt

    def confidences(masks: np.ndarray) -> np.ndarray:
        is_kept = torch.from_numpy(np.asarray(masks))[:, None]
        return model(image * is_kept).softmax(1).numpy()

    # The photo is segmented as an 8-bit picture, with its channels last.
    levels = 255 * (image[0] - image.min()) / (image.max() - image.min())
    picture = levels.permute(1, 2, 0).byte().contiguous().numpy()
    explainer = shap_bpt.Explainer(confidences, picture, num_explained_classes=1)
    values = explainer.explain_instance(N_QUERIES, method="BPT", batch_size=16, verbose_plot=False)
    return torch.from_numpy(np.asarray(values[0])).float()


def greedy_search(model: Model, image: Tensor) -> Tensor:
    """Rank n superpixels as LIMA does (Chen et al., ICLR 2024), in about n ** 2 queries.

    Each round chooses the superpixel that adds the most confidence to those chosen before, and
    takes the most from the rest. The first to be chosen gets the highest value.
    """
    from skimage.segmentation import slic

    channels_last = image[0].permute(1, 2, 0).numpy()
    superpixels = torch.from_numpy(slic(channels_last, N_SUPERPIXELS, slic_zero=True))
    target = int(model(image).argmax())

    def confidence(masks: Tensor) -> Tensor:
        return model(image * masks[:, None]).softmax(1)[:, target]

    candidates = superpixels.unique().tolist()
    ranks = torch.zeros(superpixels.shape)
    for rank in range(len(candidates), 0, -1):
        is_chosen = ranks > 0
        masks = torch.stack([is_chosen | (superpixels == candidate) for candidate in candidates])
        merits = confidence(masks) - confidence(~masks)
        best = candidates.pop(int(merits.argmax()))
        ranks[superpixels == best] = rank
    return ranks
