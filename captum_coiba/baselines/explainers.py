"""This module holds the attention methods as Captum classes.

Each class checks its options, and hands one image at a time to its formula in `formulas.py`.
"""

from collections.abc import Callable
from typing import Any, get_args

from torch import Tensor

from captum_common.arguments import Baselines, Call, Inputs, Resolution, Target
from captum_common.batch import like_inputs
from captum_common.checks import check_block, check_choice, check_integer
from captum_common.explainer import drop_in
from captum_common.layers.anatomy import Anatomy
from captum_common.layers.explainer import ImageByImage
from captum_common.layers.frames import Frame
from captum_common.question import Question

from . import formulas
from .formulas import BeyondForm
from .passes import Transformer, find_transformer

# By default LeGrad uses this many blocks, counted from the end, as its authors do.
_LEGRAD_BLOCKS = 2
# For each form of Beyond Intuition, this is the authors' first block in a model of 12 blocks.
_BEYOND_FIRST_BLOCKS = {"head": 3, "token": 5}
_BEYOND_DEPTH = 12


class AttentionExplainer(ImageByImage[Transformer]):
    """This is the base of the methods that read the attention of a plain vision transformer.

    A subclass sets `_formula` to a function of `formulas.py`. A subclass whose method has further
    options overrides `attribute` instead.
    """

    _formula: Callable[[Question, Transformer, int], Tensor]

    @drop_in
    def attribute(
        self,
        inputs: Inputs,
        baselines: Baselines = None,
        target: Target = None,
        additional_forward_args: Any = None,
        *,
        first_block: int | None = None,
        normalize: bool = True,
        internal_batch_size: int | None = None,
        resolution: Resolution = "input",
        show_progress: bool = False,
        **foreign: Any,
    ) -> Inputs:
        """Return a map in [0, 1]. The other arguments are those of `CoIBA.attribute`.

        Args:
            first_block: The first block that is used, counted from 0. A negative number counts
                from the end, and None is the published default.
            normalize: Whether to scale each map to [0, 1], as published.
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

        def map_of_image(question: Question, transformer: Transformer) -> Tensor:
            default = self._default_first_block(len(transformer.blocks))
            first = _choose_first_block(first_block, default, transformer)
            return self._formula(question, transformer, first)

        maps = self._attribute(map_of_image, call, normalize=normalize, resolution=resolution)
        return like_inputs(maps, inputs)

    def _default_first_block(self, n_blocks: int) -> int:
        """Return the block at which the method's authors begin, in a model of this depth."""
        return 0

    def _plan(self, anatomy: Anatomy, question: Question) -> Transformer:
        return find_transformer(anatomy)

    def _frame(self, transformer: Transformer) -> Frame:
        return transformer.token_map.frame


class AttentionRollout(AttentionExplainer):
    """Rollout follows the attention through all the blocks (Abnar and Zuidema, ACL 2020).

    It averages each block's attention over the heads, and multiplies those matrices together. The
    map is the same for every class.

    Examples:
        >>> attribution = AttentionRollout(model).attribute(images)
    """

    display_name = "Rollout"
    _formula = staticmethod(formulas.attention_rollout)


class GenericAttention(AttentionExplainer):
    """This is `AttentionRollout` with each attention multiplied by its gradient.

    It is the generic method of Chefer, Gur and Wolf (ICCV 2021). For CLIP, they use the last block
    alone, which is `first_block=-1`.

    Examples:
        >>> attribution = GenericAttention(model).attribute(images, target=281)
    """

    display_name = "Generic"
    _formula = staticmethod(formulas.generic_attention)


class CheferLRP(AttentionExplainer):
    """This is `AttentionRollout` with each attention replaced by its relevance times its gradient.

    The relevance comes from layer-wise relevance propagation (Chefer, Gur and Wolf, CVPR 2021).
    The authors' evaluation scripts use `first_block=1`.

    Examples:
        >>> attribution = CheferLRP(model).attribute(images, target=281)
    """

    display_name = "Chefer-LRP"
    _formula = staticmethod(formulas.chefer_lrp)


class LeGrad(AttentionExplainer):
    """LeGrad differentiates each block's own prediction with respect to that block's attention.

    A block's prediction is the target's score when the model's head is given that block's output
    (Bousselham et al., ICCV 2025). By default the last two blocks are used. If the model pools its
    tokens by attention, as SigLIP does, each block's tokens go through that pooler, and the
    pooler's attention takes the place of the block's.

    Examples:
        >>> attribution = LeGrad(model).attribute(images, target=281)
    """

    display_name = "LeGrad"
    _formula = staticmethod(formulas.legrad)

    def _default_first_block(self, n_blocks: int) -> int:
        return max(n_blocks - _LEGRAD_BLOCKS, 0)


class FullGradPlus(AttentionExplainer):
    """FullGrad+ adds up each block's input and biases, each times its gradient.

    The gradient is balanced: it treats the attention, the norms' variances and the activations'
    gates as constants. The authors call this Libra FullGrad+ (Mehri et al., CVPR 2025). With
    `normalize=False` the map keeps its sign.

    Examples:
        >>> attribution = FullGradPlus(model).attribute(images, target=281)
    """

    display_name = "FullGrad+"
    _formula = staticmethod(formulas.full_grad_plus)


class IIA(AttentionExplainer):
    """IIA is `GenericAttention` with the attention times its gradient averaged over two paths.

    One path scales the image by factors from 0 to 1, and the other scales the last block's
    attention likewise. The mean is over every pair of factors. This is Iterated Integrated
    Attributions (Barkan et al., ICCV 2023), in the form that its authors released for ViTs.

    Examples:
        >>> attribution = IIA(model).attribute(images, target=281)
    """

    display_name = "IIA"

    @drop_in
    def attribute(
        self,
        inputs: Inputs,
        baselines: Baselines = None,
        target: Target = None,
        additional_forward_args: Any = None,
        *,
        n_points: int = 6,
        first_block: int | None = None,
        normalize: bool = True,
        internal_batch_size: int | None = None,
        resolution: Resolution = "input",
        show_progress: bool = False,
        **foreign: Any,
    ) -> Inputs:
        """Return a map in [0, 1]. The other arguments are those of `GenericAttention.attribute`.

        Args:
            n_points: The number of points on each of the two paths, including both ends. The model
                is run on `n_points ** 2` scaled copies of each image.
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
        check_integer("n_points", n_points, minimum=2)

        def map_of_image(question: Question, transformer: Transformer) -> Tensor:
            first = _choose_first_block(first_block, 0, transformer)
            return formulas.iterated_integrated_attributions(question, transformer, first, n_points)

        maps = self._attribute(map_of_image, call, normalize=normalize, resolution=resolution)
        return like_inputs(maps, inputs)


class BeyondIntuition(AttentionExplainer):
    """Beyond Intuition multiplies a weighted `AttentionRollout` by an integrated gradient.

    The gradient is that of the last block's attention, averaged over the path from a zero image to
    the input (Chen et al., TMLR 2023).

    Examples:
        >>> attribution = BeyondIntuition(model).attribute(images, target=281, form="token")
    """

    display_name = "Beyond"

    @drop_in
    def attribute(
        self,
        inputs: Inputs,
        baselines: Baselines = None,
        target: Target = None,
        additional_forward_args: Any = None,
        *,
        form: BeyondForm = "head",
        n_points: int = 20,
        first_block: int | None = None,
        normalize: bool = True,
        internal_batch_size: int | None = None,
        resolution: Resolution = "input",
        show_progress: bool = False,
        **foreign: Any,
    ) -> Inputs:
        """Return a map in [0, 1]. The other arguments are those of `GenericAttention.attribute`.

        Args:
            form: Whether to weight the attention by "head" or by "token".
            n_points: The number of points on the path from zero to the image, including both ends.
            first_block: The first block that is used. In a model of 12 blocks, the default is 3
                for "head" and 5 for "token". It scales with the depth: 6 and 10 for 24 blocks.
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
        check_choice("form", form, get_args(BeyondForm))
        check_integer("n_points", n_points, minimum=2)

        def map_of_image(question: Question, transformer: Transformer) -> Tensor:
            default = len(transformer.blocks) * _BEYOND_FIRST_BLOCKS[form] // _BEYOND_DEPTH
            first = _choose_first_block(first_block, default, transformer)
            return formulas.beyond_intuition(question, transformer, first, form, n_points)

        maps = self._attribute(map_of_image, call, normalize=normalize, resolution=resolution)
        return like_inputs(maps, inputs)


def _choose_first_block(first_block: int | None, default: int, transformer: Transformer) -> int:
    """Return the user's first block, checked and counted from 0, or else the default."""
    if first_block is None:
        return default
    return check_block(first_block, len(transformer.blocks))
