"""Ridge regression, for a batch of examples. It knows nothing of masks."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Ridge:
    """Of features (..., n, d). It works in the smaller of the two spaces, the rows' or the
    features', so that time and memory are linear in n once that is large.

    A penalty is relative to a row's mean square: it is the ratio of noise to signal in one row.
    """

    def __init__(self, features: Tensor) -> None:
        self._features, (self._n, d) = features, features.shape[-2:]
        self._dual = self._n <= d
        self._gram = features @ features.mT if self._dual else features.mT @ features
        total = self._gram.diagonal(dim1=-2, dim2=-1).sum(-1)
        self._unit = (total / self._n).clamp(min=1e-30)

    def factor(self, penalty: Tensor | float) -> Tensor:
        system = self._gram.clone()
        system.diagonal(dim1=-2, dim2=-1).add_((penalty * self._unit)[..., None])
        return torch.linalg.cholesky_ex(system).L  # which does not wait for the device

    def solve(self, factor: Tensor, responses: Tensor) -> Tensor:
        """(..., n, k) -> the coefficients, (..., d, k)."""
        if self._dual:
            return self._features.mT @ torch.cholesky_solve(responses, factor)
        return torch.cholesky_solve(self._features.mT @ responses, factor)

    def likeliest(self, response: Tensor, penalties: Sequence[float]) -> Tensor:
        """The penalty under which a response (..., n, 1) has the highest marginal likelihood."""
        costs = []
        for penalty in penalties:
            factor = self.factor(penalty)
            misfit = response - self._features @ self.solve(factor, response)
            squares = (response * misfit).sum((-2, -1)).clamp(min=1e-300)
            spread = factor.diagonal(dim1=-2, dim2=-1).square() / (penalty * self._unit)[..., None]
            costs.append(self._n * squares.log() + spread.log().sum(-1))
        return response.new_tensor(penalties)[torch.stack(costs).argmin(0)]
