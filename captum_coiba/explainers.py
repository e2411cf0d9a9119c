"""CoIBA and IBA, as Captum classes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from captum_common.arguments import Baselines, Call, Inputs
from captum_common.batch import in_users_layout, like_inputs
from captum_common.checks import check_choice
from captum_common.explainer import choose_preset, drop_in
from captum_common.layers.explainer import RESOLUTIONS, Resolution, measure_values
from captum_common.seeding import example_seeds

from .calibration import CalibratedLayers
from .explanation import BottleneckExplanation
from .optimise import fit_maps, spread
from .presets import COIBA_PRESETS, IBA_PRESETS, Preset


@dataclass(frozen=True, kw_only=True)
class BottleneckCall(Call):
    """The arguments of one call of CoIBA or IBA, which `attribute` describes."""

    preset: Literal["fast", "paper"] = "fast"
    beta: float | None = None
    n_updates: int | None = None
    n_noise_samples: int | None = None
    lr: float | None = None
    bound: Literal["first", "all"] | None = None
    resolution: Resolution = "input"


class BottleneckExplainer(CalibratedLayers):
    _PRESETS: ClassVar[Mapping[str, Preset]]

    @drop_in
    def attribute(
        self,
        inputs: Inputs,
        baselines: Baselines = None,
        target: Any = None,
        additional_forward_args: Any = None,
        *,
        against: Any = None,
        preset: Literal["fast", "paper"] = "fast",
        beta: float | None = None,
        n_updates: int | None = None,
        n_noise_samples: int | None = None,
        lr: float | None = None,
        bound: Literal["first", "all"] | None = None,
        internal_batch_size: int | None = None,
        resolution: Resolution = "input",
        seed: int | None = None,
        show_progress: bool = False,
        **foreign: Any,
    ) -> Inputs:
        """The information, in bits, that the model needs from each place to keep the target.

        Args:
            inputs: Images, (B, C, H, W), as the model takes them.
            baselines: Not used: noise takes the place of what is removed.
            target: The class, in any of Captum's forms. None is each example's predicted class.
                Pass it by keyword, since `LayerGradCam` has it in second place.
            additional_forward_args: Passed to the model after the images.
            against: Another class, in the same forms: explain the target's logit minus this one's.
            preset: "fast", whose values may improve between releases, or "paper", whose never
                change. Each of the next five overrides the preset's value.
            beta: The price of information. Higher values give sparser maps.
            n_updates: Steps of the fit.
            n_noise_samples: Noisy copies of an image in each step.
            lr: The size of a step.
            bound: CoIBA only: count the information at the "first" layer, or the mean of "all".
            internal_batch_size: The most rows in one forward pass, which bounds the memory.
            resolution: "input" gives the input's shape, summing to the total bits; "layer" gives
                (B, 1, h, w), in bits per token.
            seed: Fixes the noise, the same for every example. None draws from torch's generator.
            show_progress: Show a progress bar.

        Returns:
            A non-negative tensor, or a tuple of one if `inputs` is a tuple.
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
        return like_inputs(self._explain(call, final_pass=False).attribution, inputs)

    def explain(
        self,
        inputs: Any,
        baselines: Baselines = None,
        target: Any = None,
        additional_forward_args: Any = None,
        **options: Any,
    ) -> BottleneckExplanation:
        """The maps of `attribute`, whose arguments it takes, with the evidence behind them.

        It costs one more forward pass, for the confidence through the fitted bottleneck.
        """
        keywords = self._own_keywords(options, BottleneckCall)
        call = BottleneckCall(inputs, baselines, target, additional_forward_args, **keywords)
        return self._explain(call, final_pass=True)

    def _explain(self, call: BottleneckCall, final_pass: bool) -> BottleneckExplanation:
        preset = choose_preset(
            self._PRESETS,
            call.preset,
            beta=call.beta,
            n_updates=call.n_updates,
            n_noise_samples=call.n_noise_samples,
            lr=call.lr,
            bound=call.bound,
        )
        resolution = check_choice("resolution", call.resolution, RESOLUTIONS)
        with self._borrowing(call) as (question, plan):
            images = question.batch.inputs
            seeds = example_seeds(call.seed, len(images))
            statistics = self._statistics(question, plan)
            measure_values(question)
            label = self.get_name() if call.show_progress else None
            maps = fit_maps(question, plan, statistics, preset, seeds, final_pass, label)
        tokens = plan.sites[0].tokens
        attribution = spread(maps.bits, images) if resolution == "input" else maps.bits.clone()
        fields = {"attribution": attribution, "inputs": images, **maps._asdict()}
        return BottleneckExplanation(
            **{
                name: v if v.ndim == 1 else in_users_layout(v, question.batch.axes)
                for name, v in fields.items()
            },
            layers=plan.names,
            grid_size=tokens.shape,
            n_prefix_tokens=tokens.n_prefix,
            axes=tokens.axes,
            n_calibration_images=statistics.n_images,
            self_calibrated=statistics.synthetic,
            method=self.get_name(),
            _axes=question.batch.axes,
            _quantity=question.quantity,
        )


class CoIBA(BottleneckExplainer):
    """One information bottleneck across many layers (Hong, Kim, Jeon and Lee, CVPR 2025).

    It finds the layers and the token grid by itself, and calibrates itself if it is given no data.

    Examples:
        >>> coiba = CoIBA(model)
        >>> attribution = coiba.attribute(images, target=281)
    """

    display_name = "CoIBA"
    _SINGLE_LAYER = False
    _PRESETS = COIBA_PRESETS


class IBA(BottleneckExplainer):
    """A bottleneck at one layer, with a gate per token and channel (Schulz et al., ICLR 2020).

    Examples:
        >>> attribution = IBA(model).attribute(images, target=281)
    """

    display_name = "IBA"
    _SINGLE_LAYER = True
    _PRESETS = IBA_PRESETS
