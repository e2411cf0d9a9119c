"""The embeddings of an encoder from any library."""

from typing import Any

from torch import Tensor
from torch.nn.functional import normalize

from captum_common.arguments import working_dtype
from captum_common.outputs import field_of, unwrap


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
