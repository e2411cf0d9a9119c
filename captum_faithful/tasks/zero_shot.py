"""A CLIP model and a list of prompts, as an ordinary image classifier."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from captum_common.model_state import borrowed
from captum_common.precision import full_precision

from ..extras import import_extra
from .embeddings import embed_images, unit_rows

_PROMPTS_PER_PASS = 256


class ZeroShotClassifier(nn.Module):
    """Images in, one logit per prompt out. The text is encoded once.

    Args:
        clip: A CLIP or SigLIP model of open_clip or Hugging Face, in eval mode. CLIP's prompts
            compete in a softmax, and each of SigLIP's has a sigmoid of its own.
        prompts: One per class.
        tokenizer: From prompts to token ids; open_clip's by default, for a model with CLIP's
            vocabulary. For a Hugging Face model, its tokenizer or its processor.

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
        starts = range(0, len(self.prompts), _PROMPTS_PER_PASS)
        chunks = (list(self.prompts[start : start + _PROMPTS_PER_PASS]) for start in starts)
        with torch.inference_mode(False), borrowed([clip]):
            features = [unit_rows(encode(clip, chunk, tokenizer)) for chunk in chunks]
            self.register_buffer("text_features", torch.cat(features))
        self.training = clip.training

    @property
    def class_names(self) -> tuple[str, ...]:
        """One prompt stands for two classes."""
        if len(self.prompts) == 1:
            return f"not {self.prompts[0]}", self.prompts[0]
        return self.prompts

    def forward(self, images: Tensor) -> Tensor:
        features = embed_images(self.clip, images)
        with full_precision(features.device):
            cosines = features @ self.text_features.to(features).T
        logits = self.clip.logit_scale.to(cosines).exp() * cosines
        bias = getattr(self.clip, "logit_bias", None)
        return logits if bias is None else logits + bias


def default_tokenizer(clip: Any) -> Any:
    """Return CLIP's tokenizer for an open_clip model that has its vocabulary, and else None."""
    tokenizer = import_extra("open_clip").SimpleTokenizer(context_length=clip.context_length)
    return tokenizer if getattr(clip, "vocab_size", None) == tokenizer.vocab_size else None


def _open_clip_text(clip: Any, prompts: list[str], tokenizer: Any) -> Any:
    if tokenizer is None and (tokenizer := default_tokenizer(clip)) is None:
        raise ValueError(
            "This model does not have CLIP's vocabulary. Pass its own tokenizer: "
            "tokenizer=open_clip.get_tokenizer(MODEL_NAME)."
        )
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
