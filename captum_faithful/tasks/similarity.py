"""What makes an image resemble another, to an encoder."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from captum_common.chunks import rows_per_pass
from captum_common.panels import Panel
from captum_common.plotting import Row
from captum_common.precision import full_precision

from .embeddings import embed_images, unit_rows
from .task import Task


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
        chunks = references.split(rows_per_pass(references, None))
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
