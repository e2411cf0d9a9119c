"""MHE, MHE-e and MHE-pro, as Captum classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from captum_common.arguments import Baselines, Call, Inputs, channels_first, like_inputs, single
from captum_common.checks import check_flag
from captum_common.explainer import choose_preset, drop_in
from captum_common.score.values import N_PROBES

from . import pipeline
from .base import BlackBoxExplainer
from .cells import GridSize, choose_cells
from .explanation import MHEExplanation
from .presets import MHE_E_PRESETS, MHE_PRESETS, MHE_PRO_PRESETS, Preset

Distance = Literal["l1", "l2", "l4", "linf", "dice", "target"]


@dataclass(frozen=True, kw_only=True)
class MHECall(Call):
    """The arguments of one call of the MHE family, which `attribute` describes."""

    preset: Literal["fast", "paper"] = "fast"
    n_samples: int | None = None
    grid_size: GridSize | None = None
    feature_mask: Any = None
    epsilon: float | None = None
    distance: Distance | None = None
    n_chains: int | None = None
    n_proposals: int | None = None
    n_stages: int | None = None
    beta: float | None = None
    burn_in: int | None = None
    proposal: Literal["flip", "random"] | None = None
    compact: bool | None = None
    fit: bool | None = None
    signed: bool = False


class MetropolisExplainer(BlackBoxExplainer):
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
        n_samples: int | None = None,
        grid_size: GridSize | None = None,
        feature_mask: Any = None,
        epsilon: float | None = None,
        distance: Distance | None = None,
        n_chains: int | None = None,
        n_proposals: int | None = None,
        n_stages: int | None = None,
        beta: float | None = None,
        burn_in: int | None = None,
        proposal: Literal["flip", "random"] | None = None,
        compact: bool | None = None,
        fit: bool | None = None,
        signed: bool = False,
        perturbations_per_eval: int | None = None,
        internal_batch_size: int | None = None,
        seed: int | None = None,
        show_progress: bool = False,
        **foreign: Any,
    ) -> Inputs:
        """A map in [0, 1] in every channel, so that `inputs * map` is the explained image.

        Args:
            inputs: Images (B, C, H, W) or volumes (B, C, D, H, W), as the model takes them.
            baselines: What replaces the masked part, in the model's input space. None is zero.
            target: The class, in any of Captum's forms. None is each example's predicted class.
            additional_forward_args: Passed to the model after the images. A tensor with B rows
                is per-example; close over one that all examples share.
            against: Another class, in the same forms: explain the target's logit minus this one's.
            preset: "fast", whose values may improve between releases, or "paper", whose never
                change. The options down to `fit` override its values; one that it does not use
                is an error.
            n_samples: The most images that the model is given per example, everything counted.
            grid_size: Cells per axis, as one number or one per axis.
            feature_mask: Integer ids of groups (superpixels, say), in place of the grid. If
                `n_samples` pays for every mask of them, a fast preset gives exact Shapley values.
            epsilon: How far a mask may move the prediction and still be accepted. Not in MHE-e.
            distance: How that is measured: a norm or Dice over all classes, or the "target"
                alone. The default is "l4", or "target" for classes that do not compete.
            n_chains: Chains that advance together, in one forward pass.
            n_proposals: Proposals per chain and step; the chain moves to the best accepted.
            n_stages: MHE-pro: the number of grids, from coarse to `grid_size`.
            beta: Paper: the least probability of flipping a cell.
            burn_in: Paper: steps per chain that are not recorded, inside `n_samples`.
            proposal: Paper: "flip" cells, or draw "random" masks.
            compact: Paper: between masks that both fit well, never move to the larger.
            fit: Fast: end with `fit_confidence`. Not in MHE-e.
            signed: Return evidence for as positive and against as negative, in [-1, 1].
            perturbations_per_eval: A forward pass holds at most this times B rows.
            internal_batch_size: The most rows in one forward pass.
            seed: Fixes the masks, the same for every example. None draws from torch's generator.
            show_progress: Show a progress bar.
            **foreign: IntegratedGradients' keywords are ignored with a warning; others are errors.

        Returns:
            A tensor of the inputs' shape, or a tuple of one if `inputs` is a tuple.
        """
        self._check_foreign(foreign)
        call = MHECall(
            inputs,
            baselines,
            target,
            additional_forward_args,
            against=against,
            preset=preset,
            n_samples=n_samples,
            grid_size=grid_size,
            feature_mask=feature_mask,
            epsilon=epsilon,
            distance=distance,
            n_chains=n_chains,
            n_proposals=n_proposals,
            n_stages=n_stages,
            beta=beta,
            burn_in=burn_in,
            proposal=proposal,
            compact=compact,
            fit=fit,
            signed=signed,
            internal_batch_size=internal_batch_size,
            perturbations_per_eval=perturbations_per_eval,
            seed=seed,
            show_progress=show_progress,
        )
        (record,) = self._explain(call, [target], keep_samples=False)
        return like_inputs(record.attribution, inputs, None)

    def explain(
        self,
        inputs: Any,
        baselines: Baselines = None,
        target: Any = None,
        additional_forward_args: Any = None,
        *,
        keep_samples: bool = False,
        **options: Any,
    ) -> MHEExplanation:
        """The maps of `attribute`, whose arguments it takes, with confidences and diagnostics.

        Args:
            keep_samples: Keep every mask and its score in the record.
        """
        keywords = self._own_keywords(options, MHECall)
        call = MHECall(inputs, baselines, target, additional_forward_args, **keywords)
        (record,) = self._explain(call, [target], keep_samples)
        return record

    def _explain(
        self, call: MHECall, targets: Sequence[Any], keep_samples: bool
    ) -> list[MHEExplanation]:
        preset = choose_preset(
            self._PRESETS,
            call.preset,
            n_samples=call.n_samples,
            grid_size=call.grid_size,
            epsilon=call.epsilon,
            distance=call.distance,
            n_chains=call.n_chains,
            n_proposals=call.n_proposals,
            n_stages=call.n_stages,
            beta=call.beta,
            burn_in=call.burn_in,
            proposal=call.proposal,
            compact=call.compact,
            fit=call.fit,
        )
        if call.proposal == "random" and call.beta is not None:
            raise ValueError("proposal='random' does not use beta. Leave it out.")
        check_flag("signed", call.signed)
        question = self._question(call)
        default_grid = self._PRESETS[call.preset].grid_size
        groups = channels_first(single(call.feature_mask, "feature_mask"), question.axes)
        cells = choose_cells(call.grid_size, default_grid, groups, question.images, question.axes)
        if question.reads_values:
            preset = replace(preset, fixed_queries=preset.fixed_queries + N_PROBES)
        request = pipeline.Request(preset, cells, targets, call.signed, keep_samples)
        return pipeline.explain(question, request, self._run(call, preset.n_samples))


class ClassFreeChains(MetropolisExplainer):
    """Chains that follow the whole prediction, and so serve every class."""

    def explain_classes(
        self,
        inputs: Any,
        classes: Sequence[Any],
        baselines: Baselines = None,
        additional_forward_args: Any = None,
        **options: Any,
    ) -> list[MHEExplanation]:
        """One record per entry of `classes`, from one run. It takes the options of `explain`.

        Each entry is a target in any of Captum's forms. One beyond the first costs only the
        queries that fit its map, on top of `n_samples`.

        Examples:
            >>> cat, dog = MHE(model).explain_classes(images, [281, 207])
        """
        if not hasattr(classes, "__len__") or len(classes) == 0:
            raise ValueError(f"classes must be a list of one or more targets, not {classes!r}.")
        keep_samples = options.pop("keep_samples", False)
        keywords = self._own_keywords(options, MHECall)
        call = MHECall(
            inputs, baselines, additional_forward_args=additional_forward_args, **keywords
        )
        return self._explain(call, list(classes), keep_samples)


class MHE(ClassFreeChains):
    """The Metropolis-Hastings Explainer (Mi, Pan and Li, CVPR 2026).

    It finds the regions that reproduce the model's confidence, evidence against included, from
    the model's outputs alone.

    Examples:
        >>> attribution = MHE(model).attribute(images, target=281)
        >>> MHE(model).explain(images).plot()
    """

    display_name = "MHE"
    _PRESETS = MHE_PRESETS


class MHEe(MetropolisExplainer):
    """MHE for supporting evidence alone: its chains are drawn to a high confidence.

    Examples:
        >>> attribution = MHEe(model).attribute(images, target=281)
    """

    display_name = "MHE-e"
    _PRESETS = MHE_E_PRESETS


class MHEPro(ClassFreeChains):
    """MHE in stages, from a coarse grid to a fine one.

    Examples:
        >>> attribution = MHEPro(model).attribute(images, target=281)
    """

    display_name = "MHE-pro"
    _PRESETS = MHE_PRO_PRESETS
