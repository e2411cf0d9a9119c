"""The embeddings of an encoder from any library.

What makes an image resemble another, to an encoder.

A CLIP model and a list of prompts, as an ordinary image classifier.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from captum_common.arguments import full_precision, working_dtype
from captum_common.model_state import borrowed
from captum_common.plotting import Panel, Row
from captum_common.runner import default_rows_per_pass
from captum_common.score.outputs import field_of, unwrap

from ..names import import_extra
from .task import Task


def embed_images(encoder: Any, images: Tensor) -> Tensor:
    """Of a model with two towers, only the image's runs."""
    towers = (getattr(encoder, name, None) for name in ("encode_image", "get_image_features"))
    return unit_rows(next(filter(None, towers), encoder)(images))


def unit_rows(raw: Any) -> Tensor:
    """(n, D), each of length 1."""
    fields = (field_of(raw, name) for name in ("image_embeds", "pooler_output"))
    pooled = next((found for found in fields if found is not None), None)
    if pooled is None and field_of(raw, "last_hidden_state") is not None:
        raise ValueError(
            "The encoder returns tokens, and no embedding of the whole image. Say how to pool "
            "them: pass lambda x: encoder(x).last_hidden_state[:, 0] for a class token, or "
            "lambda x: encoder(x).last_hidden_state.mean(1)."
        )
    rows = unwrap(raw if pooled is None else pooled).flatten(1)
    return normalize(rows.to(working_dtype(rows)), dim=1)


class Similarity(Task):
    """Images in, the cosine with each reference out.

    Args:
        encoder: A model or a function from images to embeddings, which are flattened. Of a
            Hugging Face output it reads `image_embeds` or `pooler_output`, and of a CLIP model
            the image tower.
        references: Images as the encoder takes them, or their embeddings, (K, D).

    Examples:
        >>> attribution = CoIBA(Similarity(encoder, references)).attribute(images, target=0)
    """

    output_kind = "similarity"
    embeddings: Tensor

    def __init__(self, encoder: Callable[..., Any], references: Any) -> None:
        super().__init__(encoder)
        references = torch.atleast_2d(torch.as_tensor(references)).detach()
        if not references.is_floating_point() or not references.numel():
            raise ValueError("references must be one or more images or embeddings, as floats.")
        self._photos = references if references.ndim > 2 else None
        self.register_buffer("embeddings", self._once(self._embedded, references))
        if not self.embeddings.norm(dim=1).gt(0).all():
            raise ValueError("A reference's embedding is zero or NaN, so it has no direction.")

    def forward(self, images: Tensor) -> Tensor:
        found = embed_images(self.model, images)
        if found.shape[1] != self.embeddings.shape[1]:
            raise ValueError(
                f"The encoder gives {found.shape[1]} values an image, but the references have "
                f"{self.embeddings.shape[1]}. Make them with the same encoder."
            )
        with full_precision(found.device):  # half precision cannot tell cosines near 1 apart
            return found @ self.embeddings.to(found).T

    def _embedded(self, references: Tensor) -> Tensor:
        if references.ndim == 2:
            return unit_rows(references)
        chunks = references.split(default_rows_per_pass(references))
        return torch.cat([embed_images(self.model, chunk.clone()) for chunk in chunks])

    def _name(self, column: int) -> str:
        return f"reference {column}"

    def _subjects(self) -> list[int]:
        return list(range(len(self.embeddings)))

    def _panels(self, photo: Tensor, rows: Sequence[tuple[int, Row]]) -> list[Panel]:
        panels = [self._opening(photo)]
        for column, row in rows:
            # Whatever else is in the image lowers a cosine, and a mask would show that alike.
            signed = replace(row, signed=row.two_sided)
            panels.append(Panel(photo, f"cosine {row.confidence:.2f}", signed))
            if self._photos is not None:
                panels.append(Panel(self._photos[column], self._name(column)))
        return panels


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
