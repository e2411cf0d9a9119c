"""The balanced backward pass shares an output out exactly, and leaves the forward pass alone."""

import pytest
import timm
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from toys import TinyViT, images

from captum_coiba.balanced import Balanced


class ByHand(nn.Module):
    """A norm, an attention and a gate that call no fused function."""

    def __init__(self):
        super().__init__()
        self.mix, self.head = nn.Linear(48, 48), nn.Linear(48, 2)

    def forward(self, x):
        z = functional.unfold(x, 4, stride=4).mT
        z = z * z.square().mean(-1, keepdim=True).rsqrt()
        z = self.mix((z @ z.mT / 20).softmax(-1) @ z)
        z = functional.silu(z * (1.702 * z).sigmoid(), inplace=True)
        return self.head(functional.rms_norm(z, (48,)).mean(1))


def timm_vit():
    return timm.models.VisionTransformer(16, 4, embed_dim=8, depth=2, num_heads=2, num_classes=2)


@pytest.mark.parametrize("build", [ByHand, TinyViT, timm_vit])
def test_the_input_and_the_biases_add_up_to_the_output(build):
    model, x = build().double().eval(), images(1, dtype=torch.float64).requires_grad_()
    added = ("bias", "prefix", "cls_token", "pos_embed")
    terms = [x, *(p for name, p in model.named_parameters() if name.endswith(added))]
    for weights in model.parameters():
        weights.data += 0.3 * torch.randn_like(weights)
    # The weights of a norm must be constants, as they are during an explainer's call.
    for norm in (module for module in model.modules() if isinstance(module, nn.LayerNorm)):
        norm.requires_grad_(False).bias.zero_()
    terms = [term for term in terms if term.requires_grad]

    def shared_out(score):
        gradients = torch.autograd.grad(score, terms)
        return sum((g * term).sum() for g, term in zip(gradients, terms, strict=True))

    plain = model(x)[0, 1]
    with Balanced():
        balanced = model(x)[0, 1]
    assert_close(balanced, plain)
    assert_close(shared_out(balanced), plain)
    assert abs(shared_out(plain) - plain) > 1e-3


def test_a_factor_that_is_the_only_signal_keeps_its_gradient():
    x, prototypes = torch.randn(1, 1, 3, 4, requires_grad=True), torch.randn(1, 1, 4, 4)

    def gradient():
        fused = functional.scaled_dot_product_attention(x, prototypes, prototypes)
        return torch.autograd.grad((fused + x.softmax(-1) @ prototypes + 2 * x.sigmoid()).sum(), x)

    plain = gradient()
    with Balanced():
        assert_close(gradient(), plain)


def test_a_boolean_mask_forbids_what_it_marks_in_multi_head_attention():
    layer = nn.MultiheadAttention(8, 2)
    tokens = torch.randn(5, 1, 8)
    forbidden = torch.ones(5, 5, dtype=torch.bool).triu(1)

    def attend():
        output, _ = functional.multi_head_attention_forward(
            *(tokens, tokens, tokens, 8, 2, layer.in_proj_weight, layer.in_proj_bias),
            *(None, None, False, 0.0, layer.out_proj.weight, layer.out_proj.bias),
            attn_mask=forbidden,
        )
        return output

    expected = attend()
    with Balanced():
        assert_close(attend(), expected)
