"""Small models whose right explanation is known."""

import warnings
from contextlib import contextmanager

import pytest
import torch
from torch import nn

SUPPORT = (..., slice(4, 12), slice(16, 28))
OPPOSITION = (..., slice(20, 28), slice(4, 12))
NEUTRAL = (..., slice(18, 32), slice(18, 32))


class Planted(nn.Module):
    """On a 32x32 image, class 1 rises with the mean of one region and falls with another's."""

    def __init__(self, support=6.0, opposition=3.0, bias=-1.8):
        super().__init__()
        self.weights = support, opposition, bias
        self.eval()

    def forward(self, x):
        support, opposition, bias = self.weights
        logit = support * x[SUPPORT].flatten(1).mean(1) + bias
        logit = logit - opposition * x[OPPOSITION].flatten(1).mean(1)
        return torch.stack([torch.zeros_like(logit), logit], dim=1)


class Block(nn.Module):
    def __init__(self, width, batch_first=True, as_tuple=False):
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attn = nn.MultiheadAttention(width, 2, batch_first=batch_first)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
        self.as_tuple = as_tuple

    def forward(self, x):
        y = self.norm1(x)
        x = x + self.attn(y, y, y, need_weights=False)[0]
        x = x + self.mlp(self.norm2(x))
        return (x, "kept") if self.as_tuple else x


class TinyViT(nn.Module):
    """A class-token ViT for any input size, with a batch norm and dropout to be left alone."""

    def __init__(self, channels=3, patch=4, depth=3, n_prefix=1, batch_first=True, as_tuple=False):
        super().__init__()
        width = 8
        with torch.random.fork_rng():
            torch.manual_seed(1)
            self.embed = nn.Conv2d(channels, width, patch, patch)
            self.prefix = nn.Parameter(0.1 * torch.randn(1, n_prefix, width))
            self.blocks = nn.Sequential(
                *(Block(width, batch_first, as_tuple) for _ in range(depth))
            )
            self.norm = nn.BatchNorm1d(width)
            self.drop = nn.Dropout(0.5)
            self.head = nn.Linear(width, 4)
        self.batch_first = batch_first
        self.eval()

    def forward(self, x, scale=None):
        tokens = self.embed(x).flatten(2).mT
        tokens = torch.cat([self.prefix.expand(len(x), -1, -1), tokens], dim=1)
        tokens = tokens if self.batch_first else tokens.transpose(0, 1)
        for block in self.blocks:
            tokens = block(tokens)
            if block.as_tuple:
                tokens, rest = tokens
                assert rest == "kept"
        tokens = tokens if self.batch_first else tokens.transpose(0, 1)
        pooled = tokens[:, 0] if self.prefix.shape[1] else tokens.mean(1)
        logits = 8 * self.head(self.drop(self.norm(pooled)))
        return logits if scale is None else logits * torch.as_tensor(scale).reshape(-1, 1)


class Wrapped(nn.Module):
    """A model followed by a function, which records the size of every batch."""

    def __init__(self, model, after=lambda output: output):
        super().__init__()
        self.model, self.after, self.batches = model, after, []

    def forward(self, x, *args):
        self.batches.append(len(x))
        return self.after(self.model(x, *args))


def images(n=2, shape=(3, 16, 16), seed=0, dtype=torch.float32):
    return torch.randn(n, *shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def snapshot(model):
    """Everything about a model that an explainer must leave alone, in comparable form."""
    modules = [
        (m.training, list(m._forward_hooks), list(m._forward_pre_hooks), "forward" in vars(m))
        for m in model.modules()
    ]
    grads = [(p.requires_grad, p.grad is None or p.grad.tolist()) for p in model.parameters()]
    return modules, grads, [(v.tolist(), v.stride()) for v in model.state_dict().values()]


@contextmanager
def caught():
    """The texts of the warnings in the block, once it has ended."""
    texts = []
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        yield texts
    texts.extend(str(record.message) for record in records)


def count(texts, words):
    return sum(words in text for text in texts)


def may_warn(*beginnings):
    """Marks a test in which these warnings, given as patterns, are no surprise. Others fail it."""
    return pytest.mark.filterwarnings(*(f"ignore:{beginning}" for beginning in beginnings))
