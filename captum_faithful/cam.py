"""The nine CAMs of the MHE paper, as Captum classes. The formulas are the `grad-cam` package's.

That package's classes hook and alter the model that they are given. So they get a stand-in, and
the activations and gradients that were taken here.
"""

import io
from collections.abc import Callable
from contextlib import redirect_stderr
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from captum_common.arguments import Baselines, Call, DType, Inputs
from captum_common.batch import Axes, like_inputs
from captum_common.checks import check_flag
from captum_common.explainer import drop_in
from captum_common.layers.explainer import ImageByImage, Resolution, gradients_of
from captum_common.layers.placement import Anatomy, Placement, Site
from captum_common.layers.tracing import on_outputs
from captum_common.maps import is_constant
from captum_common.question import Question
from captum_common.runner import Pass
from captum_common.score.classes import Output
from captum_common.warnings import NoSignalWarning

from .names import import_extra

__all__ = [
    "KPCACAM",
    "EigenCAM",
    "EigenGradCAM",
    "FinerCAM",
    "GradCAM",
    "GradCAMPlusPlus",
    "HiResCAM",
    "ScoreCAM",
    "XGradCAM",
]


class _StandIn(nn.Module):
    def __init__(self, device: torch.device, question: Callable[[Tensor], Tensor] | None) -> None:
        super().__init__()
        self.placed = nn.Parameter(torch.zeros(0, device=device))  # tells grad-cam the device
        self.score = question

    def forward(self, images: Tensor) -> Tensor:
        assert self.score is not None, "only ScoreCAM runs its model"
        return self.score(images)


class CAM(ImageByImage[Site]):
    _THEIRS: ClassVar[str]
    _USES_GRADIENTS: ClassVar[bool] = True
    _NO_SIGNAL = NoSignalWarning(
        "There is no signal: nothing at this layer speaks for the target, so the map is zero. "
        "signed=True shows what speaks against it. In a ViT, a class-token head ignores the "
        "patches of the last block's output: choose an earlier layer."
    )

    def __init__(
        self,
        forward_func: Callable[..., Any],
        layer: nn.Module | str | None = None,
        *,
        output: Output = "auto",
        model: nn.Module | None = None,
        grid_size: tuple[int, int] | None = None,
        n_prefix_tokens: int | None = None,
        axes: str | None = None,
        input_axes: Axes = None,
        dtype: DType = None,
        multiply_by_inputs: bool = False,
    ) -> None:
        """The arguments not listed here are those of `CoIBA`.

        Args:
            forward_func: The model, or a differentiable function from a batch to class scores.
            layer: A module or its name. None is a CNN's last stage, or the first normalisation in
                a transformer's last block.
        """
        import_extra("pytorch_grad_cam")
        hints: dict[str, Any] = {"grid_size": grid_size, "n_prefix_tokens": n_prefix_tokens}
        super().__init__(
            forward_func,
            output=output,
            model=model,
            axes=axes,
            input_axes=input_axes,
            dtype=dtype,
            multiply_by_inputs=multiply_by_inputs,
            **hints,
        )
        self.layer = layer
        self._placement = Placement(first_block=-1) if layer is None else Placement(layer)

    @drop_in
    def attribute(
        self,
        inputs: Inputs,
        baselines: Baselines = None,
        target: Any = None,
        additional_forward_args: Any = None,
        *,
        signed: bool = False,
        internal_batch_size: int | None = None,
        resolution: Resolution = "input",
        show_progress: bool = False,
        **foreign: Any,
    ) -> Inputs:
        """A map in [0, 1]. The arguments not listed here are those of `CoIBA.attribute`.

        Args:
            signed: Keep the sign and the scale, which the published ReLU and scaling lose.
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
        check_flag("signed", signed)

        def one_map(question: Question, site: Site) -> Tensor:
            activations, gradients = self._observe(question, site)
            cam = torch.zeros_like(activations[0, 0])
            if not is_constant(activations[0]).all():
                cam = self._cam(question, activations, gradients).to(cam)
            return cam if signed else cam.clamp(min=0)

        maps = self._attribute(one_map, call, normalize=not signed, resolution=resolution)
        return like_inputs(maps, inputs)

    def _plan(self, anatomy: Anatomy, question: Question) -> Site:
        layers = self._placement.choose(anatomy)
        if len(layers) > 1:
            raise ValueError(f"{self.get_name()} takes one layer, not {len(layers)}.")
        return anatomy.sites(*layers)[0]

    def _observe(self, question: Question, site: Site) -> tuple[Tensor, Tensor]:
        """The layer's output and its gradient, both (1, channels, h, w)."""
        outputs: list[Tensor] = []

        def keep(output: Tensor) -> Tensor:
            outputs.append(output.detach().requires_grad_())
            return outputs[0].clone()  # the model may go on to overwrite it

        with torch.set_grad_enabled(self._USES_GRADIENTS), on_outputs({site.module: keep}):
            score = self._score(question, question.runner.run(question.batch.inputs.clone()))
        output = outputs[0]
        gradient = gradients_of(score, [output])[0] if self._USES_GRADIENTS else 0 * output
        if self._USES_GRADIENTS and not gradient.any():
            output = 0 * output  # even a map that ignores the class would explain nothing
        dtype = question.batch.dtype
        return site.to_image(output.detach()).to(dtype), site.to_image(gradient).to(dtype)

    def _score(self, question: Question, done: Pass) -> Tensor:
        return question.read(done).native[0]

    def _cam(self, question: Question, activations: Tensor, gradients: Tensor) -> Tensor:
        """(h, w), before the ReLU."""
        arrays = activations.cpu().numpy(), gradients.cpu().numpy()
        cam = self._theirs(question).get_cam_image(
            question.batch.inputs, None, None, *arrays, False
        )
        return torch.from_numpy(cam[0]).to(activations)

    def _theirs(self, question: Question, score: Callable[[Tensor], Tensor] | None = None) -> Any:
        kind = getattr(import_extra("pytorch_grad_cam"), self._THEIRS)
        return kind(_StandIn(question.batch.inputs.device, score), [])


class GradCAM(CAM):
    """Channels weighted by their mean gradient (Selvaraju et al., ICCV 2017).

    Examples:
        >>> attribution = GradCAM(model).attribute(images, target=281)
    """

    display_name = _THEIRS = "GradCAM"


class GradCAMPlusPlus(CAM):
    """Channels weighted by their positive gradients (Chattopadhay et al., WACV 2018)."""

    display_name, _THEIRS = "GradCAM++", "GradCAMPlusPlus"


class HiResCAM(CAM):
    """Activation times gradient, place by place (Draelos and Carin, 2020)."""

    display_name = _THEIRS = "HiResCAM"


class XGradCAM(CAM):
    """Channels weighted by their gradient where they are active (Fu et al., BMVC 2020)."""

    display_name = _THEIRS = "XGradCAM"


class FinerCAM(CAM):
    """GradCAM of the lead over the three most similar classes (Zhang et al., CVPR 2025)."""

    display_name, _THEIRS = "FinerCAM", "GradCAM"

    def _score(self, question: Question, done: Pass) -> Tensor:
        own, scores = super()._score(question, done), question.interpreter.columns(done)[0]
        target = int(question.targets)
        by_likeness = (scores - own).abs().argsort(stable=True).tolist()
        rivals = [other for other in by_likeness if other != target][:3]
        if not rivals:
            raise ValueError("FinerCAM compares classes, and this model has one. Use GradCAM.")
        targets = import_extra("pytorch_grad_cam").utils.model_targets
        return targets.FinerWeightedTarget(target, rivals, 1)(scores)


class ScoreCAM(CAM):
    """Channels weighted by the score of the image under them (Wang et al., CVPR Workshops 2020).

    It costs a forward pass per channel.
    """

    display_name = _THEIRS = "ScoreCAM"
    _USES_GRADIENTS = False

    def _cam(self, question: Question, activations: Tensor, gradients: Tensor) -> Tensor:
        scores: list[Tensor] = []

        def score(images: Tensor) -> Tensor:
            scores.append(question.read(question.runner.run(images)).native)
            return scores[-1]

        # Given all the channels at once, it would build all their images at once.
        theirs = self._theirs(question, score)
        theirs.batch_size = question.runner.chunks.size
        for channels in activations.cpu().split(theirs.batch_size, dim=1):
            with redirect_stderr(io.StringIO()):  # its progress bar has no switch
                theirs.get_cam_weights(
                    question.batch.inputs, None, [torch.clone], channels.numpy(), None
                )
        every = torch.cat(scores)
        weights = every.softmax(0) * ~is_constant(every[None])
        return (weights.view(-1, 1, 1) * activations[0]).sum(0)


class EigenCAM(CAM):
    """The activations' first principal component (Muhammad and Yeasin, IJCNN 2020).

    It ignores the class. A component has no sign of its own; here its longer tail is positive.
    """

    display_name = _THEIRS = "EigenCAM"

    def _cam(self, question: Question, activations: Tensor, gradients: Tensor) -> Tensor:
        component = super()._cam(question, activations, gradients)
        return -component if component.pow(3).sum() < 0 else component


class KPCACAM(EigenCAM):
    """`EigenCAM` with a sigmoid kernel (Karmani et al., 2024). It ignores the class."""

    display_name, _THEIRS = "KPCA-CAM", "KPCA_CAM"


class EigenGradCAM(CAM):
    """`EigenCAM` of activation times gradient, with the sign that agrees with their sum."""

    display_name = _THEIRS = "EigenGradCAM"

    def _cam(self, question: Question, activations: Tensor, gradients: Tensor) -> Tensor:
        component = super()._cam(question, activations, gradients)
        return -component if (component * activations * gradients).sum() < 0 else component
