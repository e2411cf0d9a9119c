"""Checks that wait on the device, so that none of them stops it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .notices import Notices

_HOST = torch.device("cpu")


def to_host(*tensors: Tensor) -> list[Tensor]:
    """In one transfer. Integers must be small enough for float32."""
    away = [tensor for tensor in tensors if tensor.device != _HOST]
    if not away:
        return list(tensors)
    # `cat` promotes them to the widest of their types.
    packed = torch.cat([tensor.flatten().to(away[0].device) for tensor in away]).cpu()
    parts = iter(packed.split([tensor.numel() for tensor in away]))
    return [t if t.device == _HOST else next(parts).view(t.shape).to(t.dtype) for t in tensors]


class Findings:
    """The errors and the warnings of one call. They come along with whatever is read next."""

    def __init__(self, n_examples: int) -> None:
        self.notices = Notices(n_examples)
        self._required: dict[str, Tensor] = {}
        self._noted: list[tuple[str, Sequence[int], Tensor]] = []

    def require(self, message: str, holds: Tensor) -> None:
        self._required[message] = holds & self._required.get(message, True)

    def note(self, message: str, examples: Sequence[int], where: Tensor) -> None:
        self._noted.append((message, examples, where.expand(len(examples))))

    def read(self, *tensors: Tensor) -> list[Tensor]:
        """The tensors, on the host; or the first error that was waiting."""
        required, noted, self._required, self._noted = self._required, self._noted, {}, []
        found = iter(to_host(*required.values(), *(note[2] for note in noted), *tensors))
        for message in required:
            if not next(found).tolist():
                raise ValueError(message)
        for message, examples, _ in noted:
            self.notices.add(message, examples, next(found).tolist())
        return list(found)
