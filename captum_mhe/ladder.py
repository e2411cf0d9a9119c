"""The search behind `fit_confidence`, for a batch at once. It knows nothing of models.

It works on exponents, log2(gamma). The first round tries a ladder of them, and two more close in on
the most wanted place where the error changes sign or comes within the tolerance.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

LIMIT = 5.0  # gamma lies in [1/32, 32]

# (exponents (B, n), the examples wanted) -> f(x * S ** gamma) - f(x), and NaN for the others
ErrorsAt = Callable[[Tensor, Tensor], Tensor]


class Ladder(NamedTuple):
    flattest: Tensor  # (B,): the smallest exponent allowed; NaN if there is none
    unfitted: Tensor  # the error at an exponent of 0
    tolerance: Tensor
    smallest: bool  # prefer the smallest map, or else the one closest to S

    def climb(self, errors_at: ErrorsAt, budget: int) -> tuple[Tensor, Tensor]:
        """The most wanted exponent that fits, or NaN, and its error."""
        tried = torch.zeros_like(self.flattest)[:, None]
        errors = self.unfitted.masked_fill(~(self.flattest <= 0), torch.nan)[:, None]
        done = (errors[:, 0].abs() <= self.tolerance) & (not self.smallest)
        wanted = ~(self.flattest.isnan() | done)
        for index, width in enumerate((budget - 2 * (budget // 4), budget // 4, budget // 4)):
            if width and any(wanted.tolist()):
                new = self._closer(tried, errors, width) if index else self._rungs(width)
                tried, order = torch.cat([tried, new.nan_to_num(0.0)], 1).sort(dim=1, stable=True)
                errors = torch.cat([errors, errors_at(new, wanted)], 1).gather(1, order)
        fits = errors.abs() <= self.tolerance[:, None]
        best = self._cost(tried).masked_fill(~fits, torch.inf).argmin(1, keepdim=True)
        found = tried.masked_fill(~fits, torch.nan)
        return found.gather(1, best)[:, 0], errors.gather(1, best)[:, 0]

    def _cost(self, exponents: Tensor) -> Tensor:
        """Beyond a gamma of 2, smaller gammas come first: they reach the confidence by keeping the
        evidence against, where large ones would fade the evidence for. A slight excess of
        confidence, though, is not worth flattening the map over the whole image."""
        if self.smallest:
            return -exponents
        slight = (exponents >= 0) & (exponents <= (self.unfitted[:, None] > 0))
        return exponents.abs() + torch.where(slight, 0, torch.where(exponents < 0, 1, 1 + LIMIT))

    def _rungs(self, n: int) -> Tensor:
        """Closer together near S, unless the smallest map is wanted."""
        low = self.flattest[:, None]
        if self.smallest:
            return LIMIT + (low - LIMIT) * torch.linspace(0, 1, n)
        start = low.clamp(min=0)
        flatter, sharper = ((torch.arange(1, k + 1) / k) ** 1.5 for k in (n - n // 2, n // 2))
        return torch.cat([start + (low - start) * flatter, start + (LIMIT - start) * sharper], 1)

    def _closer(self, tried: Tensor, errors: Tensor, n: int) -> Tensor:
        """Between two neighbours, about where a straight line comes within the tolerance."""
        ends, at_ends = tried.unfold(1, 2, 1), errors.unfold(1, 2, 1)
        costs, order = self._cost(ends.flatten(1)).view_as(ends).sort(2)
        ends, at_ends = ends.gather(2, order), at_ends.gather(2, order)
        fits = at_ends.abs() <= self.tolerance[:, None, None]
        promising = (fits.any(2) & ~fits.all(2)) | (at_ends.prod(2) < 0)
        # Without any such pair, the error may still dip between the two where it is smallest.
        ranks = torch.where(promising, costs[..., 0], 1e3 + at_ends.abs().sum(2).nan_to_num(1e3))
        chosen = torch.arange(len(tried)), ranks.argmin(1)
        (near, far), (at_near, at_far) = ends[chosen].T[..., None], at_ends[chosen].T[..., None]
        aim = at_near.sign() * self.tolerance[:, None] / 2
        share = ((at_near - aim) / (at_near - at_far)).nan_to_num(0.5).clamp(0.15, 0.85)
        offsets = torch.linspace(-1, 1, n + 2)[1:-1]
        share = share + offsets * offsets.abs() * torch.where(offsets < 0, share, 1 - share)
        return near + (far - near) * share
