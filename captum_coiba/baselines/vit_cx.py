"""ViT-CX (Xie et al., IJCAI 2023): masks from the last block's channels, scored by the model."""

from collections.abc import Sequence
from typing import Any

import torch
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from torch import Tensor

from captum_common.arguments import Baselines, Call, Inputs
from captum_common.batch import like_inputs
from captum_common.checks import check_flag, check_positive
from captum_common.explainer import drop_in
from captum_common.layers.explainer import ImageByImage
from captum_common.layers.placement import Anatomy, Site, site_in
from captum_common.layers.tracing import on_outputs
from captum_common.maps import along_axes, is_constant, min_max, per_map, resize, resizing_matrix
from captum_common.question import Question
from captum_common.seeding import example_seeds, make_generator

from .passes import blocks_in

_NOISE = 0.1
_MAPS_AT_ONCE = 32


def cluster_channels(channels: Tensor, size: Sequence[int], threshold: float) -> Tensor:
    """From (D, 1, h, w), each cluster's sum, (K, 1, h, w).

    The method upsamples and scales all D maps before it compares them. Both steps are linear, so
    the same cosines come from the small maps, in a fraction of the memory.
    """
    extremes = [
        resize(part, size).flatten(1).aminmax(dim=1) for part in channels.split(_MAPS_AT_ONCE)
    ]
    low, high = (per_map(torch.cat(side), channels) for side in zip(*extremes, strict=True))
    scaled = torch.where(
        per_map(is_constant(channels), channels), 0, (channels - low) / (high - low)
    )
    small = scaled[:, 0].cpu().double()
    upsampling = [
        resizing_matrix(cells, pixels).T
        for cells, pixels in zip(small.shape[1:], size, strict=True)
    ]
    products = small.flatten(1) @ along_axes(small, [u @ u.T for u in upsampling]).flatten(1).T
    norms = products.diagonal().sqrt()
    distances = (1 - (products / norms / norms[:, None]).nan_to_num(0)).clamp(min=0)
    tree = linkage(squareform(distances.numpy(), checks=False), "complete")
    labels = fcluster(tree, threshold, "distance").tolist()
    # In the order of their first channels, which rounding cannot change as it can the tree's.
    members = [[own == label for own in labels] for label in dict.fromkeys(labels)]
    return torch.stack([scaled[chosen].sum(0) for chosen in members])


def causal_map(question: Question, clusters: Tensor, clean: Tensor, seed: int) -> Tensor:
    """(H, W): the masks, weighted by their debiased confidence, over their coverage."""
    image, generator = question.batch.inputs.to(clusters), make_generator(seed)
    weighted, coverage = torch.zeros(2, *image.shape[2:], dtype=torch.float64)
    effects = []
    for part in clusters.split(question.runner.chunks.size):
        masks = min_max(resize(part, image.shape[2:]))
        draws = [torch.randn(image.shape[1:], generator=generator) for _ in masks]
        noise = _NOISE * torch.stack(draws).to(masks) * (1 - masks)
        effects.append(
            _confidence(question, image * masks + noise) - _confidence(question, image + noise)
        )
        masks = masks.cpu().double()  # an unlikely class's confidence underflows in float32
        weighted += (per_map(effects[-1], masks) * masks).sum((0, 1))
        coverage += masks.sum((0, 1))
    if not torch.cat(effects).any():
        return torch.zeros_like(coverage)
    # The clean confidence is in every weight, so it comes out of the weighted mean as a constant.
    return torch.where(coverage > 0, weighted / coverage + clean, 0) / len(clusters)


def _confidence(question: Question, images: Tensor) -> Tensor:
    return question.on_host(question.read(question.runner.run(images))).kept


class ViTCX(ImageByImage[Site]):
    """A causal explanation of a vision transformer, with no gradients.

    Examples:
        >>> attribution = ViTCX(model).attribute(images, target=281, seed=0)
    """

    display_name = "ViT-CX"

    @drop_in
    def attribute(
        self,
        inputs: Inputs,
        baselines: Baselines = None,
        target: Any = None,
        additional_forward_args: Any = None,
        *,
        distance_threshold: float = 0.1,
        normalize: bool = True,
        internal_batch_size: int | None = None,
        seed: int | None = None,
        show_progress: bool = False,
        **foreign: Any,
    ) -> Inputs:
        """A map of the input's shape. The other arguments are those of `CoIBA.attribute`.

        Args:
            distance_threshold: Channels within this cosine distance make one mask. Each mask costs
                two forward passes, so a higher value is faster.
            normalize: Scale each map to [0, 1]. The published values are not scaled.
        """
        self._check_foreign(foreign)
        call = Call(
            inputs,
            baselines,
            target,
            additional_forward_args,
            internal_batch_size=internal_batch_size,
            show_progress=show_progress,
        )
        check_positive("distance_threshold", distance_threshold)
        check_flag("normalize", normalize)

        def one_map(question: Question, site: Site) -> Tensor:
            outputs: list[Tensor] = []
            with on_outputs({site.module: lambda output: outputs.append(output.clone())}):
                clean = _confidence(question, question.batch.inputs.clone())
            channels = site.to_image(outputs[0]).to(question.batch.dtype).transpose(0, 1)
            clusters = cluster_channels(
                channels, question.batch.inputs.shape[2:], distance_threshold
            )
            causal = causal_map(question, clusters, clean, example_seeds(seed, 1)[0])
            return (min_max(causal[None])[0] if normalize else causal).to(channels)

        maps = self._attribute(one_map, call, normalize=False)
        return like_inputs(maps, inputs)

    def _plan(self, anatomy: Anatomy, question: Question) -> Site:
        return anatomy.sites(site_in(blocks_in(anatomy.calls)[-1], "attention", anatomy.calls))[0]
