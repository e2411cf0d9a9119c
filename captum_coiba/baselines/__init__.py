"""The transformer methods that the CoIBA paper compares against, and LeGrad."""

from .explainers import IIA, AttentionRollout, BeyondIntuition, CheferLRP, GenericAttention, LeGrad
from .vit_cx import ViTCX

__all__ = [
    "IIA",
    "AttentionRollout",
    "BeyondIntuition",
    "CheferLRP",
    "GenericAttention",
    "LeGrad",
    "ViTCX",
]
