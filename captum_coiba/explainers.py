"""CoIBA and IBA, as Captum classes."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from captum_common.arguments import Baselines, Inputs, baseline_batch, image_batch, like_inputs
from captum_common.checks import check_choice
from captum_common.explainer import DropIn, drop_in
from captum_common.notices import warn
from captum_common.presets import choose_preset
from captum_common.seeding import example_seeds

from .calibrated import CalibratedLayers
from .explanation import BottleneckExplanation
from .pipeline import fit_maps, spread
from .settings import FastCoIBA, FastIBA, PaperCoIBA, PaperIBA, Settings

_PRESET_KEYWORDS = ("beta", "n_updates", "n_noise_samples", "lr", "bound")


class BottleneckExplainer(DropIn, CalibratedLayers):
    _PRESETS: ClassVar[Mapping[str, Settings]]

    @drop_in
    def attribute(
        self,
        inputs: Inputs,
        baselines: Baselines = None,
        target: Any = None,
        additional_forward_args: Any = None,
        *,
        preset: Literal["fast", "paper"] = "fast",
        beta: float | None = None,
        n_updates: int | None = None,
        n_noise_samples: int | None = None,
        lr: float | None = None,
        bound: Literal["first", "all"] | None = None,
        internal_batch_size: int | None = None,
        resolution: Literal["input", "layer"] = "input",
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
            preset: "fast", whose values may improve between releases, or "paper", whose never
                change. Each of the next five overrides the preset's value.
            beta: The price of information. Higher values give sparser maps.
            n_updates: Steps of Adam.
            n_noise_samples: Noisy copies of an image in each step.
            lr: Adam's learning rate.
            bound: CoIBA only: count the information at the "first" layer, or the mean of "all".
            internal_batch_size: The most rows in one forward pass, which bounds the memory.
            resolution: "input" gives the input's shape, summing to the total bits; "layer" gives
                (B, 1, h, w), in bits per token.
            seed: Fixes the noise, the same for every example. None draws from torch's generator.
            show_progress: Show a progress bar.

        Returns:
            A non-negative tensor, or a tuple of one if `inputs` is a tuple.
        """
        options: dict[str, Any] = {
            "preset": preset,
            "beta": beta,
            "n_updates": n_updates,
            "n_noise_samples": n_noise_samples,
            "lr": lr,
            "bound": bound,
            "internal_batch_size": internal_batch_size,
            "resolution": resolution,
            "seed": seed,
            "show_progress": show_progress,
        }
        explanation = self._explain(
            False, inputs, baselines, target, additional_forward_args, **options, **foreign
        )
        return like_inputs(explanation.attribution, inputs)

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
        return self._explain(True, inputs, baselines, target, additional_forward_args, **options)

    def _explain(
        self,
        final_pass: bool,
        inputs: Any,
        baselines: Baselines,
        target: Any,
        additional_forward_args: Any,
        *,
        preset: str = "fast",
        internal_batch_size: int | None = None,
        resolution: str = "input",
        seed: int | None = None,
        show_progress: bool = False,
        **options: Any,
    ) -> BottleneckExplanation:
        overrides = {key: options.pop(key, None) for key in _PRESET_KEYWORDS}
        self._check_foreign(options)
        settings = choose_preset(self._PRESETS, preset, **overrides)
        check_choice("resolution", resolution, ("input", "layer"))
        images = image_batch(inputs)
        if baseline_batch(baselines, images).any():
            warn(
                f"{self.get_name()} ignores baselines: calibrated noise takes their place. "
                "If you meant the class, pass it as target=."
            )
        seeds = example_seeds(seed, len(images))
        with self._borrowing(images, additional_forward_args, internal_batch_size) as (model, plan):
            statistics = self._statistics(model, plan)
            maps = fit_maps(
                model,
                plan,
                statistics,
                settings,
                target=target,
                seeds=seeds,
                final_pass=final_pass,
                progress_label=self.get_name() if show_progress else None,
            )
        grid = plan.sites[0].grid
        return BottleneckExplanation(
            attribution=spread(maps.bits, images) if resolution == "input" else maps.bits.clone(),
            **maps._asdict(),
            layers=plan.names,
            grid_size=grid.shape,
            n_prefix_tokens=grid.n_prefix,
            axes=grid.axes,
            n_calibration_images=statistics.n_images,
            self_calibrated=statistics.synthetic,
            method=self.get_name(),
            inputs=images,
        )


class CoIBA(BottleneckExplainer):
    """One information bottleneck across many layers (Hong, Kim, Jeon and Lee, CVPR 2025).

    It finds the layers and the token grid by itself, and calibrates itself if it is given no data.

    Examples:
        >>> coiba = CoIBA(model).calibrate(some_photos)  # calibrating is optional
        >>> attribution = coiba.attribute(images, target=281)
    """

    display_name = "CoIBA"
    _SINGLE_LAYER = False
    _PRESETS: ClassVar[Mapping[str, Settings]] = {"fast": FastCoIBA(), "paper": PaperCoIBA()}


class IBA(BottleneckExplainer):
    """A bottleneck at one layer, with a gate per token and channel (Schulz et al., ICLR 2020).

    Examples:
        >>> attribution = IBA(model).attribute(images, target=281)
    """

    display_name = "IBA"
    _SINGLE_LAYER = True
    _PRESETS: ClassVar[Mapping[str, Settings]] = {"fast": FastIBA(), "paper": PaperIBA()}
