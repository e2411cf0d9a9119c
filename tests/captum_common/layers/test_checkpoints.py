"""A model that checkpoints its own activations."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from toys import TinyViT, images, may_warn
from warned import ORDER_IGNORED

from captum_coiba import CoIBA
from captum_coiba.baselines import FullGradPlus, GenericAttention
from captum_faithful.cam import HiResCAM


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.model, self.reentrant, self.training = TinyViT(), reentrant, False

    def forward(self, x):
        return checkpoint(self.model, x, use_reentrant=self.reentrant)


@may_warn(ORDER_IGNORED)
@pytest.mark.parametrize("kind", [CoIBA, GenericAttention, FullGradPlus, HiResCAM])
def test_the_map_is_the_same_as_without(kind):
    one, other = (kind(m).attribute(images(), seed=0) for m in (Checkpointed(False), TinyViT()))
    torch.testing.assert_close(one, other)


@may_warn(ORDER_IGNORED, "None of the inputs have requires_grad")
@pytest.mark.parametrize("kind", [CoIBA, GenericAttention, HiResCAM])
def test_the_reentrant_kind_is_refused_with_its_remedy(kind):
    with pytest.raises(ValueError, match="use_reentrant=False"):
        kind(Checkpointed(True)).attribute(images())
