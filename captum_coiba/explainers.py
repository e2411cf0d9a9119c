"""This module holds CoIBA and IBA as Captum classes, and the record that their `explain` returns.

A call checks its options (`presets.py`), finds the layers (`plan.py`), checks any calibration
(`calibration.py`), and fits the bottleneck to each image (`optimise.py`).
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from captum_common.arguments import RESOLUTIONS, Baselines, Inputs, Resolution, Target
from captum_common.axes import Axes
from captum_common.batch import like_inputs
from captum_common.checks import check_choice
from captum_common.explainer import drop_in
from captum_common.layers.explainer import measure_value_span
from captum_common.maps import over_channels, per_map, resize
from captum_common.plotting import Plottable, Row, brief, first_to_last
from captum_common.seeding import example_seeds

from .calibration import CalibratedLayers
from .optimise import fit_maps
from .presets import (
    COIBA_PRESETS,
    IBA_PRESETS,
    BottleneckCall,
    Bound,
    Preset,
    PresetName,
    preset_for,
)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class BottleneckExplanation(Plottable):
    """This record holds the maps, the evidence behind them, and the layers and grid that were used.

    Attributes:
        attribution: What `attribute` returns, as a tensor.
        target: The class that is explained, (B,).
        bits: The information that passes through each patch token, (B, 1, h, w).
        kept: The share of each patch token's signal that passes, (B, 1, h, w). The paper calls
            it lambda.
        information_share: The share of the image's information that was needed, (B,). It is
            `bits`, relative to what would pass if every token kept 99% of its signal.
        confidence: The confidence in the target on the clean input, (B,).
        bottleneck_confidence: The confidence in the target through the fitted bottleneck, (B,).
        layers: The names of the layers that got a bottleneck.
        grid_size: The first layer's token grid, (h, w). If the model crops or pads the image, this
            is a grid of such cells over the image, which is also that of `bits` and `kept`.
        n_prefix_tokens: The number of class, distillation and register tokens that were dropped.
        axes: The order of the first layer's axes, such as "BTD" for (batch, tokens, channels).
        n_calibration_images: How many images the calibration was made on, or 0 without one.
        self_calibrated: Whether the noise came from each example itself.
        method: The explainer's name.
        inputs: The images that are explained.
    """

    attribution: Tensor
    target: Tensor
    bits: Tensor
    kept: Tensor
    information_share: Tensor
    confidence: Tensor
    bottleneck_confidence: Tensor
    layers: tuple[str, ...]
    grid_size: tuple[int, int]
    n_prefix_tokens: int
    axes: str
    n_calibration_images: int
    self_calibrated: bool
    method: str
    inputs: Tensor
    # These two serve `plot`: the layout of the inputs, such as "BHWC", and the caption's word for
    # the explained number.
    _axes: Axes = None
    _quantity: str = "confidence"

    def _row(self, example: int) -> Row:
        """Return what `plot` draws for one example."""
        image = self._channels_first_example(self.inputs, example)
        image_size = image.shape[1:]
        bits = self._channels_first_example(self.bits, example)
        kept = self._channels_first_example(self.kept, example)
        share = float(self.information_share[example])
        return Row(
            method=self.method,
            heat=resize(bits[None], image_size)[0],
            inputs=image,
            kept=resize(kept[None], image_size)[0],
            quantity=self._quantity,
            evidence=bits,
            evidence_title=f"Information that was needed\n{share:.0%} of the image's",
            confidence=float(self.confidence[example]),
            explained_confidence=float(self.bottleneck_confidence[example]),
            explained_title="Through the bottleneck",
            heat_unit="bits per token",
            evidence_unit="bits",
            two_sided=False,
        )

    def _map_on_grid(self) -> Tensor:
        """Return the maps on the token grid, before they were enlarged."""
        return self.bits

    def __repr__(self) -> str:
        return (
            f"BottleneckExplanation(target={brief(self.target)}, "
            f"confidence={brief(self.confidence)}, "
            f"bottleneck_confidence={brief(self.bottleneck_confidence)}, "
            f"layers={first_to_last(self.layers)}, grid_size={self.grid_size})"
        )


class BottleneckExplainer(CalibratedLayers):
    """This is the base of CoIBA and IBA, which differ in their presets and their layers."""

    _PRESETS: ClassVar[Mapping[str, Preset]]

    @drop_in
    def attribute(
        self,
        inputs: Inputs,
        baselines: Baselines = None,
        target: Target = None,
        additional_forward_args: Any = None,
        *,
        against: Target = None,
        preset: PresetName = "fast",
        beta: float | None = None,
        n_updates: int | None = None,
        n_noise_samples: int | None = None,
        lr: float | None = None,
        bound: Bound | None = None,
        internal_batch_size: int | None = None,
        resolution: Resolution = "input",
        seed: int | None = None,
        show_progress: bool = False,
        **foreign: Any,
    ) -> Inputs:
        """Return how many bits the model needs from each place to stay confident of the target.

        Args:
            inputs: Images, (B, C, H, W), as the model takes them.
            baselines: This is not used, since noise takes the place of what is removed.
            target: The class, in any of Captum's forms. None is each example's predicted class.
                Pass it by keyword: the second argument is `baselines`, unlike in `LayerGradCam`.
            additional_forward_args: Arguments that are passed to the model after the images.
            against: Another class, in the same forms. The map then explains the target's logit
                minus this class's.
            preset: "fast", whose values may improve between releases, or "paper", whose values
                never change. Each of the next five arguments overrides the preset's value.
            beta: How strongly the information that passes is penalised. Higher values give
                sparser maps.
            n_updates: The number of steps for which the bottleneck is optimised.
            n_noise_samples: The number of noisy copies of an image in each step.
            lr: The learning rate of those steps.
            bound: "first" penalises the information at the bottleneck's first layer, and "all" its
                mean over all the layers. IBA has one layer, and does not take this argument.
            internal_batch_size: The most images in one forward pass, counting each noisy copy.
                It bounds the memory.
            resolution: "input" gives a map of the input's shape, which sums to the total bits.
                "layer" gives the bits of each token, (B, 1, h, w).
            seed: This fixes the noise, which is then the same for every example. None draws a
                seed from torch's generator.
            show_progress: Whether to show a progress bar.

        Returns:
            A non-negative tensor. It comes in a tuple if `inputs` is a tuple.
        """
        self._check_foreign(foreign)
        call = BottleneckCall(
            inputs,
            baselines,
            target,
            additional_forward_args,
            against=against,
            preset=preset,
            beta=beta,
            n_updates=n_updates,
            n_noise_samples=n_noise_samples,
            lr=lr,
            bound=bound,
            internal_batch_size=internal_batch_size,
            resolution=resolution,
            seed=seed,
            show_progress=show_progress,
        )
        explanation = self._explain(call, final_pass=False)
        return like_inputs(explanation.attribution, inputs)

    def explain(
        self,
        inputs: Any,
        baselines: Baselines = None,
        target: Target = None,
        additional_forward_args: Any = None,
        **options: Any,
    ) -> BottleneckExplanation:
        """Return the maps together with the evidence behind them.

        It takes the arguments of `attribute`. It costs one more forward pass, which measures the
        confidence through the fitted bottleneck.
        """
        keywords = self._record_keywords(options, BottleneckCall)
        call = BottleneckCall(inputs, baselines, target, additional_forward_args, **keywords)
        return self._explain(call, final_pass=True)

    def _explain(self, call: BottleneckCall, *, final_pass: bool) -> BottleneckExplanation:
        """Do the work of `attribute` and `explain`. `fit_maps` describes `final_pass`."""
        preset = preset_for(call, self._PRESETS)
        check_choice("resolution", call.resolution, RESOLUTIONS)
        with self._borrowing(call) as (question, plan):
            batch = question.batch
            seeds = example_seeds(call.seed, len(batch))
            statistics = self._statistics
            self._check_statistics(question, plan)
            measure_value_span(question)
            maps = fit_maps(
                question,
                plan,
                statistics,
                preset,
                seeds,
                final_pass=final_pass,
                progress_label=self.get_name() if call.show_progress else None,
            )

        token_map = plan.token_map
        frame = token_map.frame
        bits = frame.on_cells(maps.bits)
        if call.resolution == "input":
            enlarged = frame.on_pixels(maps.bits, batch.size)
            attribution = _spread_over_channels(enlarged, bits.flatten(1).sum(1), batch.inputs)
        else:
            attribution = bits.clone()
        return BottleneckExplanation(
            attribution=batch.in_users_layout(attribution),
            target=maps.target,
            bits=batch.in_users_layout(bits),
            kept=batch.in_users_layout(frame.on_cells(maps.kept)),
            information_share=maps.information_share,
            confidence=maps.confidence,
            bottleneck_confidence=maps.bottleneck_confidence,
            layers=plan.names,
            grid_size=(bits.shape[2], bits.shape[3]),
            n_prefix_tokens=token_map.n_prefix,
            axes=token_map.axes,
            n_calibration_images=0 if statistics is None else statistics.n_images,
            self_calibrated=statistics is None,
            method=self.get_name(),
            inputs=batch.in_users_layout(batch.inputs),
            _axes=batch.axes,
            _quantity=question.quantity,
        )


class CoIBA(BottleneckExplainer):
    """CoIBA fits one information bottleneck across many layers of a model.

    It replaces as much of each token with noise as it can while the model keeps its prediction,
    and the map is the information that still passes (Hong, Kim, Jeon and Lee, CVPR 2025). It finds
    the layers and the token grid by itself, and needs no data but the images to explain.

    Examples:
        >>> coiba = CoIBA(model)
        >>> attribution = coiba.attribute(images, target=281)
    """

    display_name = "CoIBA"
    _SINGLE_LAYER = False
    _PRESETS = COIBA_PRESETS


class IBA(BottleneckExplainer):
    """IBA fits an information bottleneck at one layer (Schulz et al., ICLR 2020).

    It learns how much signal to let pass for each channel of each token, whereas CoIBA learns one
    share for a whole token.

    Examples:
        >>> attribution = IBA(model).attribute(images, target=281)
    """

    display_name = "IBA"
    _SINGLE_LAYER = True
    _PRESETS = IBA_PRESETS


def _spread_over_channels(maps: Tensor, total_bits: Tensor, images: Tensor) -> Tensor:
    """Give the maps the images' shape, and scale each so that it sums to its total."""
    sums = maps.flatten(1).sum(1) * images.shape[1]
    scales = total_bits / sums.clamp(min=torch.finfo(maps.dtype).tiny)
    return over_channels(maps * per_map(scales, maps), images)
