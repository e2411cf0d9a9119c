"""A CLIP model and a list of prompts, as an ordinary image classifier."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from captum_common.model_state import borrowed

from ..extras import import_extra


class ZeroShotClassifier(nn.Module):
    """Images in, one logit per prompt out. The text is encoded once.

    Args:
        clip: An open_clip model, in eval mode. For SigLIP, give the explainer `output="sigmoid"`.
        prompts: One per class.
        tokenizer: From prompts to token ids; CLIP's own by default.

    Examples:
        >>> classifier = ZeroShotClassifier(clip, ["a dog", "a cat"])
        >>> attribution = MHE(classifier).attribute(images, target=1)
    """

    text_features: Tensor

    def __init__(
        self,
        clip: nn.Module,
        prompts: Sequence[str],
        tokenizer: Callable[[list[str]], Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.clip = cast(Any, clip)
        self.prompts = (prompts,) if isinstance(prompts, str) else tuple(prompts)
        if len(self.prompts) < (2 if getattr(clip, "logit_bias", None) is None else 1):
            raise ValueError(
                "CLIP's confidence is a softmax over the prompts, so it needs two or more. "
                "Add one to compare with, such as 'something else'."
            )
        tokenize: Any = tokenizer
        if tokenize is None:
            simple = import_extra("open_clip").SimpleTokenizer
            tokenize = simple(context_length=self.clip.context_length)
        tokens = tokenize(list(self.prompts))
        with torch.inference_mode(False), borrowed([clip]):
            features = self.clip.encode_text(tokens.to(next(clip.parameters()).device))
            self.register_buffer("text_features", normalize(features, dim=-1))
        self.training = clip.training

    def forward(self, images: Tensor) -> Tensor:
        features = normalize(self.clip.encode_image(images), dim=-1)
        logits = self.clip.logit_scale.exp() * features @ self.text_features.T
        bias = getattr(self.clip, "logit_bias", None)
        return logits if bias is None else logits + bias
