"""This module holds ViT-CX (Xie et al., IJCAI 2023), which needs no gradients.

Each channel in a vision transformer's last block is a small map of the image. The method groups
similar channels, and turns each group into a mask. Its map is the mean of those masks, weighted by
the model's confidence in the target when the image is seen through each mask.
"""

from collections.abc import Sequence
from typing import Any

import torch
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from torch import Tensor

from captum_common.arguments import Baselines, Call, Inputs, Target
from captum_common.batch import like_inputs
from captum_common.checks import check_flag, check_positive
from captum_common.explainer import drop_in
from captum_common.layers.anatomy import Anatomy
from captum_common.layers.explainer import ImageByImage
from captum_common.layers.frames import WHOLE_IMAGE, Frame
from captum_common.layers.hooks import on_outputs
from captum_common.layers.placement import site_in
from captum_common.layers.tokens import Site
from captum_common.maps import along_axes, is_constant, min_max, per_map, resize, resizing_matrix
from captum_common.question import Question
from captum_common.seeding import example_seeds, make_generator

from .passes import find_blocks

# The authors fill what a mask hides with Gaussian noise of this standard deviation.
_NOISE_STD = 0.1
# At most this many channels are enlarged to the image's size at a time, which bounds the memory.
_CHANNELS_AT_ONCE = 32


class ViTCX(ImageByImage[Site]):
    """ViT-CX explains a vision transformer with masks that are made from its last block's channels.

    It weights each mask by the model's confidence in the masked image, and needs no gradients
    (Xie et al., IJCAI 2023).

    Examples:
        >>> attribution = ViTCX(model).attribute(images, target=281, seed=0)
    """

    display_name = "ViT-CX"

    @drop_in
    def attribute(
        self,
        inputs: Inputs,
        baselines: Baselines = None,
        target: Target = None,
        additional_forward_args: Any = None,
        *,
        distance_threshold: float = 0.1,
        normalize: bool = True,
        internal_batch_size: int | None = None,
        seed: int | None = None,
        show_progress: bool = False,
        **foreign: Any,
    ) -> Inputs:
        """Return a map of the input's shape. The other arguments are those of `CoIBA.attribute`.

        Args:
            distance_threshold: Channels within this cosine distance of one another are merged into
                one mask. Each mask costs two forward passes, so a higher value is faster.
            normalize: Whether to scale each map to [0, 1]. The published values are not scaled.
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

        def map_of_image(question: Question, site: Site) -> Tensor:
            clean_confidence, channels = _run_clean(question, site)
            clusters = _cluster_channels(channels, question.batch.size, distance_threshold)
            (image_seed,) = example_seeds(seed, n_examples=1)
            saliency = _mean_of_masks(question, clusters, clean_confidence, image_seed)
            # The map is scaled here, in float64, because float32 could round its variation away.
            if normalize:
                saliency = min_max(saliency[None])[0]
            return saliency.to(channels)

        maps = self._attribute(map_of_image, call, normalize=False)
        return like_inputs(maps, inputs)

    def _plan(self, anatomy: Anatomy, question: Question) -> Site:
        """Find the norm before the last block's attention, whose channels become the masks."""
        last_block = find_blocks(anatomy.calls)[-1]
        norm = site_in(last_block, "attention", anatomy.calls)
        anatomy.check_cut([norm, last_block])
        (site,) = anatomy.sites(norm)
        return site

    def _frame(self, site: Site) -> Frame:
        """Return the whole image, since the masks are laid over it before the map is made."""
        return WHOLE_IMAGE


def _run_clean(question: Question, site: Site) -> tuple[Tensor, Tensor]:
    """Return the clean image's confidence, and the output of the layer as (channels, 1, h, w)."""
    outputs: list[Tensor] = []
    with on_outputs({site.module: lambda output: outputs.append(output.clone())}):
        confidence = _confidence(question, question.batch.inputs.clone())
    channels = site.to_image(outputs[0]).to(question.batch.dtype).transpose(0, 1)
    return confidence, site.tokens.frame.on_cells(channels)


def _cluster_channels(channels: Tensor, image_size: Sequence[int], threshold: float) -> Tensor:
    """Group similar channels, and return the sum of each group, (clusters, 1, h, w).

    As published, the method enlarges every channel to the image's size, and scales it to [0, 1],
    before it compares the channels. Both steps are linear, so this function gets the same results
    from the channels at their own size, in a fraction of the memory.
    """
    scaled = _scale_as_if_enlarged(channels, image_size)
    distances = _cosine_distances_as_if_enlarged(scaled, image_size)
    tree = linkage(squareform(distances.numpy(), checks=False), "complete")
    labels = fcluster(tree, threshold, "distance").tolist()
    # Rounding can change how scipy numbers the clusters, so they are ordered by first channel.
    members: dict[int, list[int]] = {}
    for channel, label in enumerate(labels):
        members.setdefault(label, []).append(channel)
    return torch.stack([scaled[cluster].sum(0) for cluster in members.values()])


def _scale_as_if_enlarged(channels: Tensor, image_size: Sequence[int]) -> Tensor:
    """Scale each channel so that its enlargement spans [0, 1]. A constant one becomes zero."""
    extremes = [
        resize(part, image_size).flatten(1).aminmax(dim=1)
        for part in channels.split(_CHANNELS_AT_ONCE)
    ]
    low = per_map(torch.cat([part.min for part in extremes]), channels)
    high = per_map(torch.cat([part.max for part in extremes]), channels)
    scaled = (channels - low) / (high - low)
    return torch.where(per_map(is_constant(channels), channels), 0, scaled)


def _cosine_distances_as_if_enlarged(channels: Tensor, image_size: Sequence[int]) -> Tensor:
    """Return 1 - cosine between the enlargements of every two channels, on the CPU.

    Enlarging multiplies each axis by a matrix U. For two channels a and b, <U a, U b> equals
    <a, (U^T U) b>, and U^T U is only as large as the token grid's axis.
    """
    small_maps = channels[:, 0].cpu().double()
    gram_matrices = []
    for n_cells, n_pixels in zip(small_maps.shape[1:], image_size, strict=True):
        enlarging = resizing_matrix(n_cells, n_pixels)
        gram_matrices.append(enlarging.T @ enlarging)
    inner_products = small_maps.flatten(1) @ along_axes(small_maps, gram_matrices).flatten(1).T
    lengths = inner_products.diagonal().sqrt()
    # A channel of zeros has no direction, and counts as unlike all the others.
    cosines = (inner_products / lengths / lengths[:, None]).nan_to_num(0)
    return (1 - cosines).clamp(min=0)


def _mean_of_masks(
    question: Question, clusters: Tensor, clean_confidence: Tensor, seed: int
) -> Tensor:
    """Return the method's map, (H, W), on the CPU and in float64.

    Each of the K clusters is enlarged and scaled to a mask M. With the confidence p, the image x,
    and noise e that fills what M hides,

        effect = p(x * M + e) - p(x + e)
        map    = sum((effect + p(x)) * M) / sum(M) / K

    The second term of the effect takes out what the noise alone does to the confidence.
    """
    image_size = question.batch.size
    image = question.batch.inputs.to(clusters)
    generator = make_generator(seed)
    # The sums are in float64, since the confidence in an unlikely class underflows in float32.
    weighted_sum = torch.zeros(image_size, dtype=torch.float64)
    coverage = torch.zeros(image_size, dtype=torch.float64)
    has_effect = False
    for chunk in clusters.split(question.runner.chunks.size):
        masks = min_max(resize(chunk, image_size))
        # Each mask has a draw of its own, so that its noise does not depend on the chunk size.
        draws = [torch.randn(image.shape[1:], generator=generator) for _ in masks]
        noise = _NOISE_STD * torch.stack(draws).to(masks) * (1 - masks)
        masked_confidence = _confidence(question, image * masks + noise)
        unmasked_confidence = _confidence(question, image + noise)
        effects = masked_confidence - unmasked_confidence
        has_effect |= bool(effects.any())
        masks_on_host = masks.cpu().double()
        weighted_sum += (per_map(effects, masks) * masks_on_host).sum((0, 1))
        coverage += masks_on_host.sum((0, 1))

    if not has_effect:
        return torch.zeros_like(coverage)
    # The formula adds p(x) to every effect, which is the same as adding it to their weighted mean.
    weighted_mean = weighted_sum / coverage + clean_confidence
    return torch.where(coverage > 0, weighted_mean, 0) / len(clusters)


def _confidence(question: Question, images: Tensor) -> Tensor:
    """Return the model's confidence in the target for each image, on the CPU and in float64."""
    reading = question.read(question.runner.run(images))
    # For a classifier `kept` is the confidence. For a real number it is scaled to act like one.
    return question.on_host(reading).kept
