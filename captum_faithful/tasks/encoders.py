"""These wrappers make an encoder explainable, by comparing its embeddings with fixed ones.

`Similarity` compares an image with reference images. `ZeroShotClassifier` compares it with text
prompts, which turns a CLIP model into an ordinary classifier.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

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

_PROMPTS_PER_PASS = 256  # This bounds the memory that a long list of prompts takes.

Tokenizer = Callable[..., Any]


class Similarity(Task):
    """This task returns the cosine between an image's embedding and that of each reference.

    Args:
        encoder: A model or a function from images to embeddings, which are flattened. A Hugging
            Face output is read at `image_embeds` or `pooler_output`. If it is a CLIP model, only
            its image encoder runs.
        references: Images as the encoder takes them, or their embeddings, (K, D).

    Examples:
        >>> attribution = CoIBA(Similarity(encoder, references)).attribute(images, target=0)
    """

    output_kind = "similarity"
    embeddings: Tensor

    def __init__(self, encoder: Callable[..., Any], references: Any) -> None:
        super().__init__(encoder)
        references = torch.atleast_2d(torch.as_tensor(references)).detach()
        if not references.is_floating_point() or references.numel() == 0:
            raise ValueError("references must be one or more images or embeddings, as floats.")
        self._reference_images = references if references.ndim > 2 else None
        with self._setting_up():
            self.register_buffer("embeddings", self._embed_references(references))
        has_direction = self.embeddings.norm(dim=1) > 0
        if not has_direction.all():
            raise ValueError("A reference's embedding is zero or NaN, so it has no direction.")

    def forward(self, images: Tensor) -> Tensor:
        """Return each image's cosine with each of the K references, (B, K)."""
        embeddings = _embed_images(self.model, images)
        if embeddings.shape[1] != self.embeddings.shape[1]:
            raise ValueError(
                f"The encoder gives {embeddings.shape[1]} values an image, but the references have "
                f"{self.embeddings.shape[1]}. Make them with the same encoder."
            )
        return _cosines(embeddings, self.embeddings)

    def _embed_references(self, references: Tensor) -> Tensor:
        are_embeddings = references.ndim == 2
        if are_embeddings:
            return _unit_embeddings(references)
        chunks = references.split(default_rows_per_pass(references))
        # The encoder gets copies, in case it writes to its input.
        return torch.cat([_embed_images(self.model, chunk.clone()) for chunk in chunks])

    def _column_name(self, column: int) -> str:
        return f"reference {column}"

    def _default_columns(self) -> list[int]:
        return list(range(len(self.embeddings)))

    def _panels(self, photo: Tensor, rows: Sequence[tuple[int, Row]]) -> list[Panel]:
        """Return the photo, and then each map beside the reference image that it is about."""
        panels = [self._photo_panel(photo)]
        for column, row in rows:
            # A region can matter because it lowers the cosine, and an unsigned map would draw it
            # as a match. So if the method gives evidence both for and against, that is drawn.
            signed_row = replace(row, signed=row.two_sided)
            panels.append(Panel(photo, f"cosine {row.confidence:.2f}", signed_row))
            if self._reference_images is not None:
                panels.append(Panel(self._reference_images[column], self._column_name(column)))
        return panels


class ZeroShotClassifier(nn.Module):
    """This classifier returns a CLIP model's logit for each prompt. The text is encoded once.

    Args:
        clip: A CLIP or SigLIP model of open_clip or Hugging Face, in eval mode. CLIP's prompts
            compete in a softmax, and each of SigLIP's has a sigmoid of its own.
        prompts: A text for each class.
        tokenizer: A function from prompts to token ids. For a Hugging Face model, pass its
            tokenizer or its processor. An open_clip model with CLIP's vocabulary needs none.

    Examples:
        >>> classifier = ZeroShotClassifier(clip, ["a dog", "a cat"])
        >>> attribution = MHE(classifier).attribute(images, target=1)
    """

    text_features: Tensor

    def __init__(
        self,
        clip: nn.Module,
        prompts: Sequence[str],
        tokenizer: Tokenizer | None = None,
    ) -> None:
        super().__init__()
        self.clip: Any = clip
        self.prompts = (prompts,) if isinstance(prompts, str) else tuple(prompts)
        # SigLIP adds a bias to its logits, and CLIP does not.
        is_siglip = getattr(clip, "logit_bias", None) is not None
        self.output_kind = "sigmoid" if is_siglip else "logits"
        fewest_prompts = 1 if is_siglip else 2
        if len(self.prompts) < fewest_prompts:
            raise ValueError(
                "CLIP's confidence is a softmax over the prompts, so it needs two or more. "
                "Add one to compare with, such as 'something else'."
            )
        # Autograd refuses tensors that were made in inference mode.
        with torch.inference_mode(False), borrowed([clip]):
            self.register_buffer("text_features", _embed_prompts(clip, self.prompts, tokenizer))
        self.training = clip.training

    @property
    def class_names(self) -> tuple[str, ...]:
        """Return the prompts. A single prompt stands for two classes: its negation, and itself."""
        if len(self.prompts) == 1:
            return f"not {self.prompts[0]}", self.prompts[0]
        return self.prompts

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits, (B, prompts)."""
        cosines = _cosines(_embed_images(self.clip, images), self.text_features)
        logits = self.clip.logit_scale.to(cosines).exp() * cosines
        bias = getattr(self.clip, "logit_bias", None)
        return logits if bias is None else logits + bias


def default_tokenizer(clip: Any) -> Tokenizer | None:
    """Return CLIP's tokenizer for an open_clip model that has its vocabulary, and else None."""
    tokenizer = import_extra("open_clip").SimpleTokenizer(context_length=clip.context_length)
    has_clip_vocabulary = getattr(clip, "vocab_size", None) == tokenizer.vocab_size
    return tokenizer if has_clip_vocabulary else None


def _cosines(embeddings: Tensor, references: Tensor) -> Tensor:
    """Return the cosines, (B, K), between unit vectors (B, D) and (K, D)."""
    # Half precision cannot tell cosines near 1 apart.
    with full_precision(embeddings.device):
        return embeddings @ references.to(embeddings).T


def _embed_images(encoder: Callable[..., Any], images: Tensor) -> Tensor:
    """Return the images' embeddings as unit vectors, (B, D)."""
    # A CLIP model's `forward` wants text too. open_clip and Hugging Face each have a method for
    # images alone.
    for method_name in ("encode_image", "get_image_features"):
        encode = getattr(encoder, method_name, None)
        if encode is not None:
            return _unit_embeddings(encode(images))
    return _unit_embeddings(encoder(images))


def _unit_embeddings(output: Any) -> Tensor:
    """Return the embeddings in an encoder's output as unit vectors, (B, D)."""
    embeddings = unwrap(_pooled(output)).flatten(1)
    return normalize(embeddings.to(working_dtype(embeddings)), dim=1)


def _pooled(output: Any) -> Any:
    """Return the embedding in a Hugging Face output, and any other output as it is."""
    for field_name in ("image_embeds", "pooler_output"):
        embeddings = field_of(output, field_name)
        if embeddings is not None:
            return embeddings
    if field_of(output, "last_hidden_state") is not None:
        raise ValueError(
            "The encoder returns tokens, and no embedding of the whole image. Say how to pool "
            "them: pass lambda x: encoder(x).last_hidden_state[:, 0] for a class token, or "
            "lambda x: encoder(x).last_hidden_state.mean(1)."
        )
    return output


def _embed_prompts(clip: nn.Module, prompts: Sequence[str], tokenizer: Tokenizer | None) -> Tensor:
    """Return the prompts' embeddings as unit vectors, (prompts, D)."""
    encode = _encode_with_open_clip if hasattr(clip, "encode_text") else _encode_with_transformers
    embeddings = []
    for start in range(0, len(prompts), _PROMPTS_PER_PASS):
        chunk = list(prompts[start : start + _PROMPTS_PER_PASS])
        embeddings.append(_unit_embeddings(encode(clip, chunk, tokenizer)))
    return torch.cat(embeddings)


def _encode_with_open_clip(clip: Any, prompts: list[str], tokenizer: Tokenizer | None) -> Any:
    if tokenizer is None:
        tokenizer = default_tokenizer(clip)
    if tokenizer is None:
        raise ValueError(
            "This model does not have CLIP's vocabulary. Pass its own tokenizer: "
            "tokenizer=open_clip.get_tokenizer(MODEL_NAME)."
        )
    device = next(clip.parameters()).device
    return clip.encode_text(tokenizer(prompts).to(device))


def _encode_with_transformers(clip: Any, prompts: list[str], tokenizer: Tokenizer | None) -> Any:
    if tokenizer is None:
        raise ValueError("A Hugging Face model needs its tokenizer, as the third argument.")
    # SigLIP reads the last position, and so must be padded as it was in training.
    length = clip.config.text_config.max_position_embeddings
    tokens = tokenizer(
        text=prompts, padding="max_length", truncation=True, max_length=length, return_tensors="pt"
    )
    return clip.get_text_features(**tokens.to(clip.device))
