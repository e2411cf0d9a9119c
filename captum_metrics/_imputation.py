"""Linear imputation: each removed pixel becomes the weighted mean of its neighbours."""

import math
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import cg, splu
from torch import Tensor


def impute(image: Tensor, removed: Tensor) -> Tensor:
    """The image (C, ...) with the pixels in the boolean mask (...) solved for, in float64."""
    pixels = image.flatten(1).T.cpu().double().numpy().copy()
    unknown = removed.flatten().cpu().numpy()
    if unknown.any():
        equations = _laplacian(tuple(removed.shape))[unknown]
        system, known = equations[:, unknown].tocsc(), -(equations[:, ~unknown] @ pixels[~unknown])
        if removed.ndim == 2:  # symmetric and positive definite, so no pivots need searching for
            options = {"SymmetricMode": True}
            factors = splu(system, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options=options)
            pixels[unknown] = factors.solve(known)
        else:  # a volume's factors would not fit in memory
            pixels[unknown] = np.stack([cg(system, side, atol=0)[0] for side in known.T], axis=1)
    return torch.from_numpy(pixels).T.reshape(image.shape)


@lru_cache(maxsize=2)
def _laplacian(shape: tuple[int, ...]) -> Any:
    """A neighbour weighs 1 / distance^2: in a plane, ROAD's 1/6 and 1/12 up to a factor."""
    index = np.arange(math.prod(shape)).reshape(shape)
    rows, columns, weights = [], [], []
    for offset in filter(any, product((-1, 0, 1), repeat=len(shape))):
        here = tuple(slice(max(-o, 0), n - max(o, 0)) for o, n in zip(offset, shape, strict=True))
        there = tuple(slice(max(o, 0), n - max(-o, 0)) for o, n in zip(offset, shape, strict=True))
        rows.append(index[here].ravel())
        columns.append(index[there].ravel())
        weights.append(np.full(len(rows[-1]), 1 / np.count_nonzero(offset)))
    places = np.concatenate(rows), np.concatenate(columns)
    neighbours = sparse.csr_matrix((np.concatenate(weights), places), (index.size, index.size))
    return (sparse.diags(neighbours @ np.ones(index.size)) - neighbours).tocsr()
