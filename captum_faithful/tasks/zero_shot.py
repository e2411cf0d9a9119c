"""A CLIP model and a list of prompts, as an ordinary image classifier."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from captum_common.model_state import borrowed

from ..extras import import_extra
from .embeddings import embed_images, unit_rows


class ZeroShotClassifier(nn.Module):
    """Images in, one logit per prompt out. The text is encoded once.

    Args:
        clip: A CLIP or SigLIP model of open_clip or Hugging Face, in eval mode. CLIP's prompts
            compete in a softmax, and each of SigLIP's has a sigmoid of its own.
        prompts: One per class.
        tokenizer: From prompts to token ids; open_clip's for CLIP by default. For a Hugging Face
            model, its tokenizer or its processor.

    Examples:
        >>> classifier = ZeroShotClassifier(clip, ["a dog", "a cat"])
        >>> attribution = MHE(classifier).attribute(images, target=1)
    """

    text_features: Tensor

    def __init__(
        self,
        clip: nn.Module,
        prompts: Sequence[str],
        tokenizer: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__()
        self.clip = cast(Any, clip)
        self.prompts = (prompts,) if isinstance(prompts, str) else tuple(prompts)
        self.output_kind = "logits" if getattr(clip, "logit_bias", None) is None else "sigmoid"
        if len(self.prompts) < (2 if self.output_kind == "logits" else 1):
            raise ValueError(
                "CLIP's confidence is a softmax over the prompts, so it needs two or more. "
                "Add one to compare with, such as 'something else'."
            )
        encode = _open_clip_text if hasattr(clip, "encode_text") else _transformers_text
        with torch.inference_mode(False), borrowed([clip]):
            features = encode(clip, list(self.prompts), tokenizer)
            self.register_buffer("text_features", unit_rows(features))
        self.training = clip.training

    def forward(self, images: Tensor) -> Tensor:
        features = embed_images(self.clip, images)
        logits = self.clip.logit_scale.exp() * features @ self.text_features.to(features).T
        bias = getattr(self.clip, "logit_bias", None)
        return logits if bias is None else logits + bias


def _open_clip_text(clip: Any, prompts: list[str], tokenizer: Any) -> Any:
    if tokenizer is None:
        tokenizer = import_extra("open_clip").SimpleTokenizer(context_length=clip.context_length)
    return clip.encode_text(tokenizer(prompts).to(next(clip.parameters()).device))


def _transformers_text(clip: Any, prompts: list[str], tokenizer: Any) -> Any:
    if tokenizer is None:
        raise ValueError("A Hugging Face model needs its tokenizer, as the third argument.")
    # SigLIP reads the last position, and so must be padded as it was in training.
    length = clip.config.text_config.max_position_embeddings
    tokens = tokenizer(
        text=prompts, padding="max_length", truncation=True, max_length=length, return_tensors="pt"
    )
    return clip.get_text_features(**tokens.to(clip.device))
