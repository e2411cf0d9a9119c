"""The search behind `fit_confidence`: an exponent gamma for which S ** gamma keeps the confidence.

It works on log2(gamma) and knows nothing of models.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise

LIMIT = 5.0  # gamma lies in [1/32, 32]
LARGEST_AREA = 0.9
_AREA_STEPS = 12


@dataclass
class GammaSearch:
    error_at: Callable[[float], float]  # f(x * S ** gamma) - f(x), for one query
    area_at: Callable[[float], float]
    tolerance: float
    budget: int
    errors: dict[float, float] = field(default_factory=dict)

    def closest(self) -> float | None:
        """A fit near S. Beyond a gamma of 2, smaller gammas come first: they reach the confidence
        by keeping the evidence against, where large ones would fade the evidence for."""
        flattest = self._flattest()
        if flattest is None:
            return None
        start = max(flattest, 0.0)
        sharper = [start + (LIMIT - start) * share for share in (0, 0.2, 0.5, 1)]
        flatter = [start + (flattest - start) * share for share in (0, 0.15, 0.35, 0.6, 1)]
        # A slight excess of confidence is not worth flattening the map over the whole image.
        found = self._walk(sharper[:2]) if self._error(start) > 0 else None
        if found is None:
            found = self._walk(flatter, reserve=self.budget // 3)
        return self._walk(sharper) if found is None else found

    def smallest(self) -> float | None:
        """The fit of smallest area that a ladder down from the largest gamma meets."""
        flattest = self._flattest()
        if flattest is None:
            return None
        return self._walk([*range(int(LIMIT), math.floor(flattest), -1), flattest], refine=4)

    def _walk(self, ladder: list[float], reserve: int = 0, refine: int = 2) -> float | None:
        """The first fit along the ladder, or between two rungs whose errors differ in sign."""
        if self._fits(ladder[0]):
            return ladder[0]
        for near, far in pairwise(ladder):
            if self._left() <= reserve:
                break
            if self._fits(far) or self._error(near) * self._error(far) < 0:
                return self._bisect(near, far, refine)
        return None

    def _bisect(self, near: float, far: float, refine: int) -> float | None:
        """Close in on the edge of the tolerance that is nearest to `near`."""
        best = far if self._fits(far) else None
        while self._left() > 0 and (best is None or (refine := refine - 1) >= 0):
            share = 0.5
            if best is None:  # aim where a straight line crosses zero, but keep off the ends
                share = self._error(near) / (self._error(near) - self._error(far))
            middle = near + (far - near) * min(max(share, 0.2), 0.8)
            if middle in self.errors:
                break
            if self._fits(middle):
                best = far = middle
            elif self._error(middle) * self._error(near) < 0:
                far = middle
            else:
                near = middle
        return best

    def _flattest(self) -> float | None:
        """The smallest exponent whose map is small enough to be a success. Areas cost no query."""
        low, high = -LIMIT, LIMIT
        if self.area_at(high) > LARGEST_AREA:
            return None
        if self.area_at(low) <= LARGEST_AREA:
            return low
        for _ in range(_AREA_STEPS):
            middle = (low + high) / 2
            low, high = (low, middle) if self.area_at(middle) <= LARGEST_AREA else (middle, high)
        return high

    def _error(self, exponent: float) -> float:
        if exponent not in self.errors and self._left() > 0:
            self.errors[exponent] = self.error_at(exponent)
        return self.errors.get(exponent, math.nan)

    def _fits(self, exponent: float) -> bool:
        return abs(self._error(exponent)) <= self.tolerance

    def _left(self) -> int:
        return self.budget - len(self.errors)
