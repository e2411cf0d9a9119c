"""This module offers MHE, MHE-e and MHE-pro as Captum classes. `pipeline.py` does their work."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from captum_common.arguments import Baselines, DType, FeatureMask, Inputs, Target, Tensors, single
from captum_common.axes import InputAxes
from captum_common.batch import like_inputs
from captum_common.checks import check_flag
from captum_common.explainer import drop_in, option_or, refuses_call_options
from captum_common.features import Features, GridSize, choose_features
from captum_common.items import make_items
from captum_common.packing import PackedBatch, any_batch
from captum_common.question import Question
from captum_common.runner import ModelFunction
from captum_common.score.classes import Output
from captum_common.score.readings import Distance
from captum_common.score.values import N_PROBES

from . import pipeline
from .black_box import BlackBoxExplainer
from .explanation import MHEExplanation
from .options import preset_for
from .presets import (
    MHE_E_PRESETS,
    MHE_PRESETS,
    MHE_PRO_PRESETS,
    MHECall,
    Preset,
    PresetName,
    ProposalName,
)

# The regression's memory grows with the square of the number of features.
_MOST_FEATURES = 2048
_TOO_FEW = (
    "The paper's map compares features, but an example differs from its baseline in fewer than two "
    "columns or tokens. Use preset='fast'."
)
_TOO_MANY = (
    "{n_features} cells, columns or tokens are too many to sample; the limit is "
    f"{_MOST_FEATURES}. Join them into fewer groups with feature_mask. For an image or a signal, a "
    "coarser grid_size will do too."
)


class MetropolisExplainer(BlackBoxExplainer):
    """This is the base of the MHE family, whose members differ only in their presets."""

    _PRESETS: ClassVar[Mapping[str, Preset]]

    @refuses_call_options
    def __init__(
        self,
        forward_func: ModelFunction,
        output: Output = "auto",
        *,
        signed: bool = False,
        input_axes: InputAxes = None,
        dtype: DType = None,
        multiply_by_inputs: bool = False,
    ) -> None:
        """
        Args:
            forward_func: The model, or any function from a batch to class scores. It may return
                a tensor, a numpy array, a Hugging Face output, or a dict with "logits".
            output: What the scores are: "logits", "probabilities", "sigmoid" (binary or
                multi-label logits), or a function from the output to confidences. "auto" detects
                logits and softmax probabilities, and refuses anything else. An output with a single
                column stands for the two classes (1 - p, p). "value" is any real number, such as an
                age, and "similarity" is a real number that should be high. A module may declare its
                own kind in an attribute `output_kind`.
            signed: The default of `attribute`'s option of this name.
            input_axes: The inputs' layout, such as "BHWC", "BTCHW" or "BCT". The maps come back
                in it. None is channels-first images or volumes, a table, or token ids. For a tuple
                of inputs, this is a tuple too.
            dtype: `torch.bfloat16` or `torch.float16` runs the model under autocast.
            multiply_by_inputs: Accepted for compatibility with IntegratedGradients, and ignored.
        """
        super().__init__(
            forward_func,
            output,
            input_axes=input_axes,
            dtype=dtype,
            multiply_by_inputs=multiply_by_inputs,
        )
        self.signed = check_flag("signed", signed)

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
        n_samples: int | None = None,
        grid_size: GridSize | None = None,
        feature_mask: FeatureMask = None,
        epsilon: float | None = None,
        distance: Distance | None = None,
        n_chains: int | None = None,
        n_proposals: int | None = None,
        n_stages: int | None = None,
        beta: float | None = None,
        burn_in: int | None = None,
        proposal: ProposalName | None = None,
        compact: bool | None = None,
        fit: bool | None = None,
        gradients: bool | None = None,
        signed: bool | None = None,
        perturbations_per_eval: int | None = None,
        internal_batch_size: int | None = None,
        seed: int | None = None,
        show_progress: bool = False,
        **foreign: Any,
    ) -> Inputs:
        """Return a map in [0, 1] in every channel, so that `inputs * map` is the explained image.

        Args:
            inputs: Images (B, C, H, W), volumes (B, C, D, H, W), a table (B, columns), token ids
                (B, T), or a tuple of those, as the model takes them.
            baselines: What replaces the masked part, in the model's input space. None is zero, and
                a fast preset then also samples images with flat colours, which can hide what zero
                cannot. Token ids have no default. A tuple of inputs needs a tuple.
            target: The class, in any of Captum's forms. None is each example's predicted class.
                With `signed`, and inputs that are not images, it is a model's only column.
            additional_forward_args: Passed to the model after the inputs. A tensor with B rows
                is split among the examples. If all of them share such a tensor, bind it in a
                lambda instead.
            against: Another class, in the same forms: explain the target's logit minus this one's.
            preset: "fast" may improve between releases, while "paper" never changes. The options
                from `n_samples` to `gradients` override the preset's values. Passing an option that
                the preset does not use raises an error.
            n_samples: The most inputs that the model is given per example, everything counted.
                The default is several times smaller with gradients than without. For token ids
                it is 40, plus 6 for each token, up to the default for images.
            grid_size: Cells per axis, as one number or one per axis.
            feature_mask: Integer ids of groups (superpixels, or one-hot columns), in place of the
                grid. If `n_samples` covers all the masks of the groups, columns or tokens, a fast
                preset gives exact Shapley values.
            epsilon: How far a mask may move the prediction and still be accepted. Not in MHE-e.
            distance: How that move is measured. "l1", "l2", "l4", "linf" and "dice" compare the
                confidences of all the classes, and "target" only the target's. The default is
                "l4", or "target" for a multi-label model or a regressor.
            n_chains: Chains that advance together, in one forward pass.
            n_proposals: Proposals per chain and step; the chain moves to the best accepted.
            n_stages: The number of grids, from coarse to `grid_size`. Only in MHE-pro.
            beta: The least probability of flipping a cell. Only in the paper preset.
            burn_in: Steps per chain that are not recorded, though `n_samples` counts them. Only in
                the paper preset.
            proposal: Whether to "flip" cells, or to draw "random" masks. Only in the paper preset.
            compact: If a chain's mask and its proposal are both within a tenth of `epsilon`, never
                move to the larger. Only in the paper preset.
            fit: Sharpen or flatten the map at the end, until the explained image keeps the model's
                confidence, as `fit_confidence` does. Only in the fast presets of MHE and MHE-pro.
            gradients: None uses the model's gradients if a trial shows that they predict its
                output, and its values alone otherwise. True raises an error instead, and False
                never tries. The paper preset uses values alone.
            signed: Return evidence for as positive and against as negative, in [-1, 1]. None is
                the constructor's value.
            perturbations_per_eval: A forward pass holds at most this times B rows.
            internal_batch_size: The most rows in one forward pass.
            seed: Fixes the masks, the same for every example. None draws from torch's generator.
            show_progress: Show a progress bar.
            **foreign: IntegratedGradients' keywords are ignored with a warning; others are errors.

        Returns:
            A tensor of the inputs' shape, or a tuple if `inputs` is a tuple.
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
            gradients=gradients,
            signed=signed,
            internal_batch_size=internal_batch_size,
            perturbations_per_eval=perturbations_per_eval,
            seed=seed,
            show_progress=show_progress,
        )
        return self._in_form_of(self._attribution(call), inputs)

    def explain(
        self,
        inputs: Tensors,
        baselines: Baselines = None,
        target: Target = None,
        additional_forward_args: Any = None,
        *,
        keep_samples: bool = False,
        **options: Any,
    ) -> MHEExplanation:
        """Return the maps of `attribute`, whose arguments it takes, with their diagnostics.

        Args:
            keep_samples: Keep every mask and its score in the record.
        """
        keywords = self._record_keywords(options, MHECall)
        call = MHECall(inputs, baselines, target, additional_forward_args, **keywords)
        (record,) = self._explain(call, [target], keep_samples)
        return record

    def _attribution(self, call: MHECall) -> Tensors:
        question, request = self._resolve(call, [call.target])
        if not request.call.signed:
            (record,) = pipeline.explain(question, request)
            return record.attribution
        (effects,) = pipeline.effects_alone(question, request)
        return pipeline.signed_maps(effects, request.features[0], question.batch)

    def _in_form_of(self, attribution: Tensors, inputs: Inputs) -> Inputs:
        """Return the attribution as Captum's counterpart of this class would."""
        return like_inputs(attribution, inputs)

    def _explain(
        self, call: MHECall, targets: Sequence[Target], keep_samples: bool
    ) -> list[MHEExplanation]:
        """Return a record for each target."""
        question, request = self._resolve(call, targets)
        return pipeline.explain(question, request._replace(keep_samples=keep_samples))

    def _check_options(self, inputs: Tensor, options: Mapping[str, Any]) -> None:
        """Refuse options of `attribute` that do not suit such inputs, without calling the model."""
        self._resolve(MHECall(inputs, **self._record_keywords(options, MHECall)), [None])

    def _resolve(
        self, call: MHECall, targets: Sequence[Target]
    ) -> tuple[Question, pipeline.Request]:
        """Check a call, and return its question with what the pipeline needs to answer it."""
        preset = preset_for(call, self._PRESETS)
        call = replace(call, signed=option_or(call.signed, self.signed))
        question = self._any_question(call)
        batch = question.batch
        features: Sequence[Features]
        if isinstance(batch, PackedBatch):
            preset = self._PRESETS[call.preset].for_items().with_options(call)
            features = make_items(batch, call.grid_size, call.feature_mask)
            if call.preset == "paper" and any(items.count < 2 for items in features):
                raise ValueError(_TOO_FEW)
        else:
            feature_mask: Tensor | None = single(call.feature_mask, "feature_mask")
            features = choose_features(batch, call.grid_size, preset.grid_size, feature_mask)
        if question.reads_values:
            preset = replace(preset, fixed_queries=preset.fixed_queries + N_PROBES)

        n_features = max(example_features.count for example_features in features)
        if n_features > _MOST_FEATURES:
            raise ValueError(_TOO_MANY.format(n_features=n_features))
        return question, pipeline.Request(self.get_name(), call, preset, features, targets)

    def _any_question(self, call: MHECall) -> Question:
        """Do as `_question` does, for inputs of any kind."""
        batch = any_batch(call, self.input_axes)
        return Question(
            self.forward_func,
            call,
            output=self.output,
            batch=batch,
            dtype=self.dtype,
            many_masks=True,
            prefers_column=bool(call.signed) and not batch.holds_images,
        )


class MultiClassExplainer(MetropolisExplainer):
    """This is the base of MHE and MHE-pro, whose chains follow the whole prediction.

    One run of such chains can therefore serve every class.
    """

    def explain_classes(
        self,
        inputs: Tensors,
        classes: Sequence[Target],
        baselines: Baselines = None,
        additional_forward_args: Any = None,
        **options: Any,
    ) -> list[MHEExplanation]:
        """Return one record for each entry of `classes`, all from one run.

        It takes the options of `explain`. Each entry is a target in any of Captum's forms. Every
        entry after the first adds only a few queries to `n_samples`, with which its map is tuned
        to keep that class's confidence. With gradients each class needs masks of its own, so the
        default `n_samples` grows with the number of classes.

        Examples:
            >>> cat, dog = MHE(model).explain_classes(images, [281, 207])
        """
        if not hasattr(classes, "__len__") or len(classes) == 0:
            raise ValueError(f"classes must be a list of one or more targets, not {classes!r}.")
        keep_samples = options.pop("keep_samples", False)
        keywords = self._record_keywords(options, MHECall)
        call = MHECall(
            inputs, baselines, additional_forward_args=additional_forward_args, **keywords
        )
        return self._explain(call, list(classes), keep_samples)


class MHE(MultiClassExplainer):
    """This is the Metropolis-Hastings Explainer (Mi, Pan and Li, CVPR 2026).

    It finds the regions that reproduce the model's confidence, including those that count against
    the target. It needs nothing but the model's outputs, and is faster if it gets gradients too.

    Examples:
        >>> attribution = MHE(model).attribute(images, target=281)
        >>> MHE(model).explain(images).plot()
    """

    display_name = "MHE"
    _PRESETS = MHE_PRESETS


class MHEe(MetropolisExplainer):
    """MHE-e shows the supporting evidence alone, since its chains are drawn to a high confidence.

    Examples:
        >>> attribution = MHEe(model).attribute(images, target=281)
    """

    display_name = "MHE-e"
    _PRESETS = MHE_E_PRESETS


class MHEPro(MultiClassExplainer):
    """MHE-pro runs MHE in stages, from a coarse grid to a fine one.

    Examples:
        >>> attribution = MHEPro(model).attribute(images, target=281)
    """

    display_name = "MHE-pro"
    _PRESETS = MHE_PRO_PRESETS
