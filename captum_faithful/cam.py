"""This module offers the nine class activation maps (CAMs) of the MHE paper as Captum classes.

A CAM combines the channels of one layer's output into a map. The formulas come from the `grad-cam`
package. Its classes hook and alter the model that they are given, so they never get the user's
model. They get a dummy module, `_StandIn`, and activations and gradients that this file computes.

In this file a "site" is the layer together with the places of its tokens, and a "score" is the
model's own output for a class, usually a logit.
"""

import io
from collections.abc import Callable
from contextlib import redirect_stderr
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from captum_common.arguments import Baselines, Call, DType, Inputs, Resolution, Target
from captum_common.axes import Axes
from captum_common.batch import like_inputs
from captum_common.checks import check_flag
from captum_common.explainer import drop_in, refuses_call_options
from captum_common.layers.anatomy import Anatomy
from captum_common.layers.explainer import ImageByImage, gradients_of
from captum_common.layers.frames import Frame
from captum_common.layers.hooks import on_outputs
from captum_common.layers.placement import Placement
from captum_common.layers.tokens import Site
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

# FinerCAM compares the target with this many other classes, as `grad-cam` does by default.
_N_FINER_RIVALS = 3


class CAM(ImageByImage[Site]):
    """This is the base class of the CAMs. Each subclass names its formula's `grad-cam` class."""

    _PACKAGE_CLASS: ClassVar[str]
    _USES_GRADIENTS: ClassVar[bool] = True
    _NO_SIGNAL = NoSignalWarning(
        "There is no signal: nothing at this layer speaks for the target, so the map is zero. "
        "signed=True shows what speaks against it. In a ViT, a class-token head ignores the "
        "patches of the last block's output: choose an earlier layer."
    )

    @refuses_call_options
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
        """Create the explainer. The arguments not listed here are those of `CoIBA`.

        Args:
            forward_func: The model, or a differentiable function from a batch to class scores.
            layer: A module or its name. None chooses a CNN's last stage, or the first
                normalisation in a transformer's last block.
        """
        import_extra("pytorch_grad_cam")
        super().__init__(
            forward_func,
            output=output,
            model=model,
            grid_size=grid_size,
            n_prefix_tokens=n_prefix_tokens,
            axes=axes,
            input_axes=input_axes,
            dtype=dtype,
            multiply_by_inputs=multiply_by_inputs,
        )
        self.layer = layer
        self._placement = (
            Placement(single=True, is_last=True) if layer is None else Placement(layer)
        )

    @drop_in
    def attribute(
        self,
        inputs: Inputs,
        baselines: Baselines = None,
        target: Target = None,
        additional_forward_args: Any = None,
        *,
        signed: bool = False,
        internal_batch_size: int | None = None,
        resolution: Resolution = "input",
        show_progress: bool = False,
        **foreign: Any,
    ) -> Inputs:
        """Return a map in [0, 1] for each image.

        The arguments not listed here are those of `CoIBA.attribute`.

        Args:
            signed: Whether to return the raw map, with its negative values and its own scale. By
                default a ReLU is applied and the map is scaled to [0, 1], as published.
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
        make_map = partial(self._map_of_image, signed=signed)
        maps = self._attribute(make_map, call, normalize=not signed, resolution=resolution)
        return like_inputs(maps, inputs)

    def _plan(self, anatomy: Anatomy, question: Question) -> Site:
        layers = self._placement.choose(anatomy)
        if len(layers) > 1:
            raise ValueError(f"{self.get_name()} takes one layer, not {len(layers)}.")
        return anatomy.sites(*layers)[0]

    def _frame(self, site: Site) -> Frame:
        return site.tokens.frame

    def _map_of_image(self, question: Question, site: Site, signed: bool) -> Tensor:
        """Return the map of the question's one image, (h, w)."""
        activations, gradients = self._activations_and_gradients(question, site)
        every_channel_is_flat = is_constant(activations[0]).all()
        if every_channel_is_flat:
            return torch.zeros_like(activations[0, 0])
        cam = self._combine_channels(question, site, activations, gradients).to(activations)
        return cam if signed else cam.clamp(min=0)

    def _activations_and_gradients(self, question: Question, site: Site) -> tuple[Tensor, Tensor]:
        """Return the layer's output and the score's gradient there, both (1, channels, h, w)."""
        batch = question.batch
        outputs: list[Tensor] = []

        def keep(output: Tensor) -> Tensor:
            leaf = output.detach().requires_grad_()
            outputs.append(leaf)
            # The model gets a copy, since its next operation may work in place.
            return leaf.clone()

        with torch.set_grad_enabled(self._USES_GRADIENTS), on_outputs({site.module: keep}):
            model_pass = question.runner.run(batch.inputs.clone())
            score = self._score(question, model_pass)

        activations = outputs[0].detach()
        if self._USES_GRADIENTS:
            (gradients,) = gradients_of(score, [outputs[0]])
            if not gradients.any():
                # The score does not depend on this layer. Even a CAM that ignores the class must
                # then give an empty map, and not a picture of activations that nothing reads.
                activations = 0 * activations
        else:
            gradients = torch.zeros_like(activations)
        return site.to_image(activations).to(batch.dtype), site.to_image(gradients).to(batch.dtype)

    def _score(self, question: Question, model_pass: Pass) -> Tensor:
        """Return the number that is differentiated: the target's score, on the model's scale."""
        return question.read(model_pass).native[0]

    def _combine_channels(
        self, question: Question, site: Site, activations: Tensor, gradients: Tensor
    ) -> Tensor:
        """Apply the method's formula, and return the map before its ReLU, (h, w)."""
        images = question.batch.inputs
        explainer = self._package_explainer(images.device)
        # The package's classes give these parameters different names, so they go by position. No
        # formula reads the layer or the targets.
        layer = None
        targets = None
        eigen_smooth = False
        cams = explainer.get_cam_image(
            images, layer, targets, activations.cpu().numpy(), gradients.cpu().numpy(), eigen_smooth
        )
        return torch.from_numpy(cams[0]).to(activations)

    def _package_explainer(
        self, device: torch.device, score_images: Callable[[Tensor], Tensor] | None = None
    ) -> Any:
        """Return `grad-cam`'s object for this method, built on a stand-in with no layer to hook."""
        package_class = getattr(import_extra("pytorch_grad_cam"), self._PACKAGE_CLASS)
        return package_class(_StandIn(device, score_images), target_layers=[])


class GradCAM(CAM):
    """GradCAM weights each channel by its mean gradient (Selvaraju et al., ICCV 2017).

    Examples:
        >>> attribution = GradCAM(model).attribute(images, target=281)
    """

    display_name = "GradCAM"
    _PACKAGE_CLASS = "GradCAM"


class GradCAMPlusPlus(CAM):
    """GradCAM++ weights each channel by its positive gradients (Chattopadhay et al., WACV 2018)."""

    display_name = "GradCAM++"
    _PACKAGE_CLASS = "GradCAMPlusPlus"


class HiResCAM(CAM):
    """HiResCAM multiplies activation by gradient at every place (Draelos and Carin, 2020)."""

    display_name = "HiResCAM"
    _PACKAGE_CLASS = "HiResCAM"


class XGradCAM(CAM):
    """XGradCAM weights each channel by its gradient where it is active (Fu et al., BMVC 2020)."""

    display_name = "XGradCAM"
    _PACKAGE_CLASS = "XGradCAM"


class FinerCAM(CAM):
    """FinerCAM is GradCAM of the target's score minus similar classes' (Zhang et al., CVPR 2025).

    The similar classes are the three whose scores are nearest to the target's.
    """

    display_name = "FinerCAM"
    _PACKAGE_CLASS = "GradCAM"

    def _score(self, question: Question, model_pass: Pass) -> Tensor:
        target_score = super()._score(question, model_pass)
        class_scores = question.interpreter.columns(model_pass)[0]
        target = int(question.targets)
        nearest_first = (class_scores - target_score).abs().argsort(stable=True).tolist()
        rivals = [column for column in nearest_first if column != target][:_N_FINER_RIVALS]
        if not rivals:
            raise ValueError("FinerCAM compares classes, and this model has one. Use GradCAM.")
        model_targets = import_extra("pytorch_grad_cam").utils.model_targets
        lead_over_rivals = model_targets.FinerWeightedTarget(target, rivals, alpha=1)
        return lead_over_rivals(class_scores)


class ScoreCAM(CAM):
    """ScoreCAM weights each channel by the score of the image when that channel masks it.

    It costs a forward pass per channel (Wang et al., CVPR Workshops 2020).
    """

    display_name = "ScoreCAM"
    _PACKAGE_CLASS = "ScoreCAM"
    _USES_GRADIENTS = False

    def _combine_channels(
        self, question: Question, site: Site, activations: Tensor, gradients: Tensor
    ) -> Tensor:
        scores = self._channel_scores(question, site.tokens.frame.on_cells(activations))
        # If every mask gets the same score, nothing speaks for any channel.
        are_all_equal = is_constant(scores[None])
        weights = scores.softmax(0).masked_fill(are_all_equal, 0)
        return (weights.view(-1, 1, 1) * activations[0]).sum(0)

    def _channel_scores(self, question: Question, activations: Tensor) -> Tensor:
        """Return the target's score for the image under each channel's mask, (channels,).

        `grad-cam` builds a masked image for every channel that it is given, all at once, so it is
        given a chunk of channels at a time. The weights that it returns are a softmax over one
        chunk, and are discarded. The raw scores are collected instead, as it runs the stand-in.
        """
        images = question.batch.inputs
        runner = question.runner
        collected_scores: list[Tensor] = []

        def score_images(masked_images: Tensor) -> Tensor:
            scores = question.read(runner.run(masked_images)).native
            collected_scores.append(scores)
            return scores

        chunk_size = runner.chunks.size
        explainer = self._package_explainer(images.device, score_images)
        explainer.batch_size = chunk_size
        for channels in activations.cpu().split(chunk_size, dim=1):
            # The package's progress bar cannot be switched off.
            with redirect_stderr(io.StringIO()):
                explainer.get_cam_weights(
                    input_tensor=images,
                    target_layer=None,
                    # The package calls each target on the model's output, to pick the class's
                    # score. The stand-in returns that score already, so an identity will do.
                    targets=[torch.clone],
                    activations=channels.numpy(),
                    grads=None,
                )
        return torch.cat(collected_scores)


class EigenCAM(CAM):
    """EigenCAM is the activations' first principal component (Muhammad and Yeasin, IJCNN 2020).

    It ignores the class. The sign of a principal component is arbitrary, so it is chosen to give
    the map a positive skew: the values that stand out most are then the positive ones.
    """

    display_name = "EigenCAM"
    _PACKAGE_CLASS = "EigenCAM"

    def _combine_channels(
        self, question: Question, site: Site, activations: Tensor, gradients: Tensor
    ) -> Tensor:
        component = super()._combine_channels(question, site, activations, gradients)
        skew = component.pow(3).sum()
        return -component if skew < 0 else component


class KPCACAM(EigenCAM):
    """KPCA-CAM is `EigenCAM` with a sigmoid kernel (Karmani et al., 2024). It ignores the class."""

    display_name = "KPCA-CAM"
    _PACKAGE_CLASS = "KPCA_CAM"


class EigenGradCAM(CAM):
    """EigenGradCAM is the first principal component of activation times gradient.

    Its sign is chosen to agree with the sum of those products over the channels.
    """

    display_name = "EigenGradCAM"
    _PACKAGE_CLASS = "EigenGradCAM"

    def _combine_channels(
        self, question: Question, site: Site, activations: Tensor, gradients: Tensor
    ) -> Tensor:
        component = super()._combine_channels(question, site, activations, gradients)
        agreement = (component * activations * gradients).sum()
        return -component if agreement < 0 else component


class _StandIn(nn.Module):
    """A stand-in is what `grad-cam` gets in the place of the user's model."""

    def __init__(
        self, device: torch.device, score_images: Callable[[Tensor], Tensor] | None
    ) -> None:
        super().__init__()
        # The package takes its device from the model's first parameter.
        self.device_marker = nn.Parameter(torch.zeros(0, device=device))
        self.score_images = score_images

    def forward(self, images: Tensor) -> Tensor:
        assert self.score_images is not None, "only ScoreCAM runs its model"
        return self.score_images(images)
