"""These are the transformer methods that the CoIBA paper compares with, LeGrad and FullGrad+."""

from .explainers import (
    IIA,
    AttentionRollout,
    BeyondIntuition,
    CheferLRP,
    FullGradPlus,
    GenericAttention,
    LeGrad,
)
from .vit_cx import ViTCX

__all__ = [
    "IIA",
    "AttentionRollout",
    "BeyondIntuition",
    "CheferLRP",
    "FullGradPlus",
    "GenericAttention",
    "LeGrad",
    "ViTCX",
]
