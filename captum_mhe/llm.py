"""This module lets Captum's `LLMAttribution` run the MHE family.

Captum's class calls its method with a row of ones, one for each part of the prompt, and a function
that takes one such row of zeros and ones at a time. That function returns the log-probability of
the whole answer, followed by that of each of its tokens. One run explains them all.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from captum import attr
from torch import Tensor

from captum_common.model_state import borrowed
from captum_common.warnings import IgnoredArgumentWarning, warn

from . import pipeline
from .explainers import MHE, MetropolisExplainer, MHEe, MHEPro
from .layer import LayerMHE
from .presets import MHECall

# Scripts for Captum 0.8 pass this keyword. Later versions hand it on to the method.
_SKIP_TOKENS = IgnoredArgumentWarning(
    "skip_tokens is ignored here, as it is by Captum's own methods. Pass it to TextTokenInput."
)


class LLMAttribution(attr.LLMAttribution):
    """This is Captum's class for language models, which here takes MHE, MHE-e and MHE-pro too.

    The inputs, the arguments, the result and its plots are Captum's. A value is how much the
    log-probability rises, on average, when a part of the prompt is shown and not replaced by its
    baseline. Further keywords of `attribute`, such as `n_samples` and `seed`, are MHE's.

    Examples:
        >>> prompt = TextTemplateInput("{} lives in {} and speaks", ["Anna", "France"])
        >>> result = LLMAttribution(MHE(model), tokenizer).attribute(prompt, target=" French")
        >>> result.plot_token_attr(show=True)
    """

    attr_method: Any

    SUPPORTED_METHODS = (*attr.LLMAttribution.SUPPORTED_METHODS, MHE, MHEe, MHEPro)
    SUPPORTED_PER_TOKEN_ATTR_METHODS = (
        *attr.LLMAttribution.SUPPORTED_PER_TOKEN_ATTR_METHODS,
        MetropolisExplainer,
    )

    def __init__(
        self,
        attr_method: attr.PerturbationAttribution,
        tokenizer: Any,
        attr_target: str = "log_prob",
    ) -> None:
        """
        Args:
            attr_method: One of our explainers, or of Captum's, made from the language model itself.
            tokenizer: The model's tokenizer.
            attr_target: Whether the "log_prob" or the "prob" of the answer is explained.
        """
        if isinstance(attr_method, LayerMHE):
            raise TypeError("LLMAttribution replaces words, and needs no layer. Pass MHE(model).")
        super().__init__(attr_method, tokenizer, attr_target)
        if isinstance(self.attr_method, MetropolisExplainer):
            self.attr_method = _EveryToken(self.attr_method, self.model)


class _EveryToken:
    """This stands where Captum expects its method, and explains every token in one run."""

    def __init__(self, explainer: MetropolisExplainer, model: torch.nn.Module) -> None:
        """Take an explainer whose `forward_func` Captum has replaced with its own function."""
        self._explainer = explainer
        self._model = model

    def attribute(
        self, ones: Tensor, additional_forward_args: tuple[Any, ...], **options: Any
    ) -> Tensor:
        """Return the effects of the prompt's parts, (1 + tokens, parts)."""
        explainer = copy.copy(self._explainer)
        # The arguments are bound, or an answer of one token would be taken for a row per example.
        explainer.forward_func = _Remembering(explainer.forward_func, additional_forward_args)
        explainer.output = "value"
        explainer.input_axes = None

        if options.pop("skip_tokens", None) is not None:
            warn(_SKIP_TOKENS)
        keywords = explainer._record_keywords(options, MHECall)
        # As integers, the parts are kept or hidden whole.
        call = MHECall(ones.long(), **keywords)
        if call.baselines is not None:
            raise TypeError("Pass baselines to TextTemplateInput or TextTokenInput, and not here.")
        call = replace(call, baselines=0, internal_batch_size=1, perturbations_per_eval=None)

        _, answer_tokens, *_ = additional_forward_args
        question, request = explainer._resolve(call, range(1 + len(answer_tokens)))
        with borrowed([self._model]):
            effects = pipeline.effects_alone(question, request)
        return torch.cat(effects)[:, 0]


class _Remembering:
    """This wrapper of Captum's function runs the model once for each distinct prompt."""

    def __init__(self, function: Callable[..., Tensor], arguments: tuple[Any, ...]) -> None:
        self._function = function
        self._arguments = arguments
        self._answers: dict[tuple[int, ...], Tensor] = {}

    def __call__(self, switches: Tensor) -> Tensor:
        key = tuple(switches[0].tolist())
        # The whole prompt is asked about again, since that is how a random model is found out.
        if key not in self._answers or all(key):
            self._answers[key] = self._function(switches.float(), *self._arguments)
        return self._answers[key]
