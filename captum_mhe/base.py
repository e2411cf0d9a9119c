"""The constructor that all the black-box explainers share."""

from collections.abc import Callable
from typing import Any

from captum.attr import PerturbationAttribution

from captum_common.arguments import image_batch, rows_per_pass
from captum_common.classifier import Classifier
from captum_common.explainer import DropIn
from captum_common.outputs import Output, check_output


class BlackBoxExplainer(DropIn, PerturbationAttribution):
    def __init__(self, forward_func: Callable[..., Any], output: Output = "auto") -> None:
        """
        Args:
            forward_func: The model, or any function from a batch to class scores. It may return
                a tensor, a numpy array, a Hugging Face output, or a dict with "logits".
            output: What the scores are: "logits", "probabilities", "sigmoid" (binary or
                multi-label logits), or a function from the output to confidences. "auto" decides
                on the clean input. One column stands for the two classes (1 - p, p).
        """
        if not callable(forward_func):
            remedy = " Pass its .module." if hasattr(forward_func, "module") else ""
            raise TypeError(f"forward_func must be callable, not {forward_func!r}.{remedy}")
        super().__init__(forward_func)
        self.output = check_output(output)

    def _bind(
        self,
        inputs: Any,
        baselines: Any,
        additional_forward_args: Any,
        internal_batch_size: int | None,
        perturbations_per_eval: int | None,
    ) -> Classifier:
        images = image_batch(inputs)
        return Classifier(
            self.forward_func,
            images,
            baselines=baselines,
            additional_forward_args=additional_forward_args,
            output=self.output,
            batch_size=rows_per_pass(images, internal_batch_size, perturbations_per_eval),
        )
