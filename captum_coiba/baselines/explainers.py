"""The attention methods, as Captum classes."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal

from torch import Tensor

from captum_common.arguments import Baselines, Call, Inputs
from captum_common.batch import like_inputs
from captum_common.checks import check_block, check_choice, check_integer
from captum_common.explainer import drop_in
from captum_common.layers.explainer import ImageByImage, Resolution
from captum_common.layers.placement import Anatomy
from captum_common.question import Question

from . import formulas
from .formulas import full_grad_plus
from .passes import Transformer, find_transformer


class AttentionExplainer(ImageByImage[Transformer]):
    _FORMULA: ClassVar[Callable[[Question, Transformer, int], Tensor]]

    @drop_in
    def attribute(
        self,
        inputs: Inputs,
        baselines: Baselines = None,
        target: Any = None,
        additional_forward_args: Any = None,
        *,
        first_block: int | None = None,
        normalize: bool = True,
        internal_batch_size: int | None = None,
        resolution: Resolution = "input",
        show_progress: bool = False,
        **foreign: Any,
    ) -> Inputs:
        """A map in [0, 1]. The arguments not listed here are those of `CoIBA.attribute`.

        Args:
            first_block: The first block that counts, from 0. None is the published default.
            normalize: Scale each map to [0, 1], as published.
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

        def one_map(question: Question, transformer: Transformer) -> Tensor:
            first = _first(first_block, self._default_first(len(transformer.blocks)), transformer)
            return type(self)._FORMULA(question, transformer, first)

        maps = self._attribute(one_map, call, normalize=normalize, resolution=resolution)
        return like_inputs(maps, inputs)

    def _default_first(self, n_blocks: int) -> int:
        return 0

    def _plan(self, anatomy: Anatomy, question: Question) -> Transformer:
        return find_transformer(anatomy)


class AttentionRollout(AttentionExplainer):
    """The product of the blocks' mean attention (Abnar and Zuidema, ACL 2020).

    It ignores the class.

    Examples:
        >>> attribution = AttentionRollout(model).attribute(images)
    """

    display_name = "Rollout"
    _FORMULA = formulas.rollout


class GenericAttention(AttentionExplainer):
    """Rollout of attention times its gradient (Chefer, Gur and Wolf, ICCV 2021).

    For CLIP, its authors use the last block alone: `first_block=-1`.

    Examples:
        >>> attribution = GenericAttention(model).attribute(images, target=281)
    """

    display_name = "Generic"
    _FORMULA = formulas.generic


class CheferLRP(AttentionExplainer):
    """Rollout of the attention's relevance times its gradient (Chefer, Gur and Wolf, CVPR 2021).

    Its authors' evaluation scripts use `first_block=1`.

    Examples:
        >>> attribution = CheferLRP(model).attribute(images, target=281)
    """

    display_name = "Chefer-LRP"
    _FORMULA = formulas.chefer_lrp


class LeGrad(AttentionExplainer):
    """The gradient of each block's own score by its attention (Bousselham et al., ICCV 2025).

    By default it takes the last two blocks. If the model pools its tokens by attention, as SigLIP
    does, each block's tokens go through that pooler, and its attention is the one that counts.

    Examples:
        >>> attribution = LeGrad(model).attribute(images, target=281)
    """

    display_name = "LeGrad"
    _FORMULA = formulas.legrad

    def _default_first(self, n_blocks: int) -> int:
        return max(n_blocks - 2, 0)


class FullGradPlus(AttentionExplainer):
    """Each block's input and biases, times their balanced gradients (Mehri et al., CVPR 2025).

    Its authors call it Libra FullGrad+. With `normalize=False` the map keeps its sign.

    Examples:
        >>> attribution = FullGradPlus(model).attribute(images, target=281)
    """

    display_name = "FullGrad+"
    _FORMULA = full_grad_plus


class IIA(AttentionExplainer):
    """Iterated Integrated Attributions (Barkan et al., ICCV 2023), as released for ViTs.

    Examples:
        >>> attribution = IIA(model).attribute(images, target=281)
    """

    display_name = "IIA"

    @drop_in
    def attribute(
        self,
        inputs: Inputs,
        baselines: Baselines = None,
        target: Any = None,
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
        """A map in [0, 1]. The other arguments are those of `GenericAttention.attribute`.

        Args:
            n_points: On each of the two paths, ends included. It costs their square in passes.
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

        def one_map(question: Question, transformer: Transformer) -> Tensor:
            return formulas.iia(
                question, transformer, _first(first_block, 0, transformer), n_points
            )

        maps = self._attribute(one_map, call, normalize=normalize, resolution=resolution)
        return like_inputs(maps, inputs)


class BeyondIntuition(AttentionExplainer):
    """Weighted rollout times an integrated gradient (Chen et al., TMLR 2023).

    Examples:
        >>> attribution = BeyondIntuition(model).attribute(images, target=281, form="token")
    """

    display_name = "Beyond"

    @drop_in
    def attribute(
        self,
        inputs: Inputs,
        baselines: Baselines = None,
        target: Any = None,
        additional_forward_args: Any = None,
        *,
        form: Literal["head", "token"] = "head",
        n_points: int = 20,
        first_block: int | None = None,
        normalize: bool = True,
        internal_batch_size: int | None = None,
        resolution: Resolution = "input",
        show_progress: bool = False,
        **foreign: Any,
    ) -> Inputs:
        """A map in [0, 1]. The other arguments are those of `GenericAttention.attribute`.

        Args:
            form: Weight the attention by "head" or by "token".
            n_points: On the path from zero to the image, ends included.
            first_block: Of 12 blocks, 3 by head and 5 by token; in proportion for other depths.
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
        twelfths = {"head": 3, "token": 5}[check_choice("form", form, ("head", "token"))]
        check_integer("n_points", n_points, minimum=2)

        def one_map(question: Question, transformer: Transformer) -> Tensor:
            first = _first(first_block, len(transformer.blocks) * twelfths // 12, transformer)
            return formulas.beyond(question, transformer, first, form, n_points)

        maps = self._attribute(one_map, call, normalize=normalize, resolution=resolution)
        return like_inputs(maps, inputs)


def _first(given: int | None, default: int, transformer: Transformer) -> int:
    return default if given is None else check_block(given, len(transformer.blocks))
