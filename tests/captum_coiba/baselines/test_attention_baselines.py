"""CoIBA's rivals against naive transcriptions, which run a timm ViT's weights by hand."""

from functools import reduce
from types import SimpleNamespace

import pytest
import timm
import torch
from architectures import ARCHITECTURES
from sklearn.cluster import AgglomerativeClustering
from torch.nn.functional import interpolate, normalize
from torch.testing import assert_close
from toys import TinyViT, Wrapped, images, snapshot

from captum_coiba.baselines import (
    IIA,
    AttentionRollout,
    BeyondIntuition,
    CheferLRP,
    FullGradPlus,
    GenericAttention,
    LeGrad,
    ViTCX,
)
from captum_common.seeding import make_generator
from captum_faithful.models.from_timm import in_timm_names

SIZE, GRID, T, DEPTH, C = (16, 24), (4, 6), 25, 4, 2
X = images(1, (3, *SIZE), dtype=torch.float64)
EYE = torch.eye(T, dtype=torch.float64)


def lively(model):
    """Fresh ViTs attend almost evenly, which would hide many a mistake."""
    with torch.no_grad():
        for weights in model.parameters():
            weights += 0.2 * torch.randn_like(weights)
    return model.double().eval()


def small_vit(**options):
    small = {"embed_dim": 16, "depth": DEPTH, "num_heads": 2, "num_classes": 5}
    return lively(timm.models.VisionTransformer(SIZE, 4, **small, **options))


def by_hand(vit, x, last_attention=None):
    """The target's logit, and everything that happened in each block."""
    z, steps = vit._pos_embed(vit.patch_embed(x))[0], []
    for block in vit.blocks:
        s = SimpleNamespace(block=block, z=z, normed=block.norm1(z))
        s.q, s.k, s.v = block.attn.qkv(s.normed).view(T, 3, 2, 8).permute(1, 2, 0, 3)
        s.A = (s.q @ s.k.mT / 8**0.5).softmax(-1)
        if block is vit.blocks[-1] and last_attention is not None:
            s.A = last_attention.detach().requires_grad_()
        s.mixed = (s.A @ s.v).transpose(0, 1).reshape(T, 16)
        s.attended = block.ls1(block.attn.proj(s.mixed))
        s.middle = z + s.attended
        s.hidden = block.mlp.act(block.mlp.fc1(block.norm2(s.middle)))
        s.fed = block.ls2(block.mlp.fc2(s.hidden))
        z = s.out = s.middle + s.fed
        steps.append(s)
    logit = vit.forward_head(vit.norm(z)[None])[0, C]
    gradients = torch.autograd.grad(logit, [s.A for s in steps], retain_graph=True)
    for s, gradient in zip(steps, gradients, strict=True):
        s.G = gradient
    return steps


def scaled(z):
    return (z - z.min()) / (z.max() - z.min())


def upsampled(grid):
    return interpolate(grid.view(1, 1, *GRID), SIZE, mode="bilinear")[0, 0]


def product(matrices):
    return reduce(lambda so_far, matrix: matrix @ so_far, matrices)


def rows_to_one(matrix):
    return matrix / matrix.sum(1, keepdim=True)


def naive_rollout(vit, s=0):
    return product([rows_to_one(step.A.mean(0) + EYE) for step in by_hand(vit, X)[s:]])


def naive_generic(vit, s=0):
    result = EYE
    for step in by_hand(vit, X)[s:]:
        result = result + (step.G * step.A).relu().mean(0) @ result
    return result


def naive_iia(vit):
    total = 0
    for a in range(6):
        saved = by_hand(vit, a / 5 * X)[-1].A
        for b in range(6):
            steps = by_hand(vit, a / 5 * X, b / 5 * saved)
            total = total + torch.stack([(s.G * s.A).relu().mean(0) for s in steps])
    return product([rows_to_one(mean + EYE) for mean in total / 36])


def naive_beyond(vit, form, s):
    result = EYE
    for step in by_hand(vit, X)[s:]:
        if form == "head":
            i = [(A.T @ G).abs().mean() for A, G in zip(step.A, step.G, strict=True)]
            mixing = sum(own / sum(i) * A for own, A in zip(i, step.A, strict=True))
        else:
            written = torch.cat(list(step.v), 1) @ step.block.attn.proj.weight.T
            mixing = step.A.mean(0) @ (written.norm(dim=1) / step.z.norm(dim=1)).diag()
        result = result + mixing @ result
    path = sum(by_hand(vit, a / 19 * X)[-1].G for a in range(20)) / 20
    return path.relu().mean(0) * result


def naive_legrad(vit):
    total = 0
    for step in by_hand(vit, X)[-2:]:
        score = vit.head(vit.norm(step.out.mean(0)))[C]
        total = total + torch.autograd.grad(score, step.A)[0].relu().mean((0, 1))
    return total[None]


def naive_lrp(vit, s=0):
    def over(a, b):
        return a / (b + 1e-9) * (b != 0)

    def linear(r, u, layer):
        plus, minus = layer.weight.relu(), -(-layer.weight).relu()
        share = over(r, u.relu() @ plus.T - (-u).relu() @ minus.T)
        return u.relu() * (share @ plus) - (-u).relu() * (share @ minus)

    def add(r, u, v):
        a, b = u * over(r, u + v), v * over(r, u + v)
        t = a.sum().abs() + b.sum().abs()
        return [part * over(over(part.sum().abs(), t) * r.sum(), part.sum()) for part in (a, b)]

    def clone(u, one, other):
        return u * (over(one, u) + over(other, u))

    steps, matrices = by_hand(vit, X), []
    r = torch.zeros(T, 16, dtype=torch.float64)
    r[0] = linear(torch.eye(5).double()[C], vit.norm(steps[-1].out)[0], vit.head)
    for step in reversed(steps):
        block = step.block
        skip, r = add(r, step.middle, step.fed)
        r = linear(linear(r, step.hidden, block.mlp.fc2), block.norm2(step.middle), block.mlp.fc1)
        skip, r = add(clone(step.middle, skip, r), step.z, step.attended)
        r = linear(r, step.mixed, block.attn.proj).view(T, 2, 8).transpose(0, 1)
        share = over(r, step.A @ step.v)
        r_a, r_v = step.A * (share @ step.v.mT) / 2, step.v * (step.A.mT @ share) / 2
        share = over(r_a, step.q @ step.k.mT)
        r_q, r_k = step.q * (share @ step.k) / 2, step.k * (share.mT @ step.q) / 2
        joined = torch.stack([r_q, r_k, r_v]).permute(2, 0, 1, 3).reshape(T, 48)
        r = clone(step.z, skip, linear(joined, step.normed, block.attn.qkv))
        matrices.insert(0, EYE + (step.G * r_a).relu().mean(0))
    return product(matrices[s:])


TRANSCRIBED = {
    "rollout": (AttentionRollout, {}, naive_rollout),
    "rollout from 1": (AttentionRollout, {"first_block": 1}, lambda vit: naive_rollout(vit, 1)),
    "generic": (GenericAttention, {}, naive_generic),
    "generic, last": (GenericAttention, {"first_block": -1}, lambda vit: naive_generic(vit, 3)),
    "lrp": (CheferLRP, {}, naive_lrp),
    "lrp from 1": (CheferLRP, {"first_block": 1}, lambda vit: naive_lrp(vit, 1)),
    "iia": (IIA, {"internal_batch_size": 7}, naive_iia),
    "beyond by head": (BeyondIntuition, {}, lambda vit: naive_beyond(vit, "head", 1)),
    "beyond by token": (
        BeyondIntuition,
        {"form": "token", "first_block": 2},
        lambda vit: naive_beyond(vit, "token", 2),
    ),
    "legrad": (LeGrad, {}, naive_legrad),
}


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("name", TRANSCRIBED)
def test_against_the_formulas(name, fused):
    kind, options, naive = TRANSCRIBED[name]
    vit = small_vit(init_values=None if fused else 0.7)
    for block in vit.blocks:
        block.attn.fused_attn = fused
    expected = scaled(upsampled(naive(vit)[0, 1:]))
    assert_close(kind(vit).attribute(X, target=C, **options)[0, 1], expected, atol=1e-4, rtol=0)


def test_the_read_out_follows_the_head():
    vit = small_vit(global_pool="avg")
    found = GenericAttention(vit).attribute(X, target=C, resolution="layer")
    assert_close(found.flatten(), scaled(naive_generic(vit)[1:, 1:].mean(0)))
    found = BeyondIntuition(vit).attribute(X, target=C, resolution="layer")
    assert_close(found.flatten(), scaled(naive_beyond(vit, "head", 1)[1:, 1:].mean(0)))
    vit.forward_head = lambda tokens, **_: vit.head(tokens[:, 0] + tokens[:, 1:].mean(1))
    found, matrix = AttentionRollout(vit).attribute(X, resolution="layer"), naive_rollout(vit)
    assert_close(found.flatten(), scaled(matrix[0, 1:] + matrix[1:, 1:].mean(0)))


def test_vit_cx_against_its_formulas():
    vit, generator = small_vit(), make_generator(3)
    maps = torch.stack([scaled(upsampled(m)) for m in by_hand(vit, X)[-1].normed[1:].T]).detach()
    unit = normalize(maps.flatten(1))
    clustering = AgglomerativeClustering(
        None, metric="precomputed", linkage="complete", distance_threshold=0.1
    )
    labels = torch.tensor(clustering.fit_predict(1 - unit @ unit.T))
    masks = [scaled(maps[labels == label].sum(0)) for label in dict.fromkeys(labels.tolist())]
    assert 1 < len(masks) < len(maps)

    def p(x):
        return vit(x).softmax(1)[0, C]

    total = 0
    for mask in masks:
        noise = 0.1 * torch.randn(3, *SIZE, generator=generator).double() * (1 - mask)
        total = total + (p(X * mask + noise) - p(X + noise) + p(X)) * mask
    found = ViTCX(vit).attribute(X, target=C, seed=3, normalize=False, internal_batch_size=2)
    assert_close(found[0, 0], total / sum(masks) / len(masks))


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_hugging_face_gives_the_maps_of_timm_with_the_same_weights(implementation, tmp_path):
    from safetensors.torch import load_file
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 16, "intermediate_size": 64, "image_size": SIZE, "patch_size": 4}
    config = ViTConfig(
        **sizes,
        num_hidden_layers=DEPTH,
        num_attention_heads=2,
        num_labels=5,
        layer_norm_eps=1e-6,
        attn_implementation=implementation,
    )
    theirs, twin = lively(ViTForImageClassification(config)), small_vit()
    theirs.save_pretrained(tmp_path)
    twin.load_state_dict(in_timm_names(load_file(tmp_path / "model.safetensors")))
    before = snapshot(theirs)
    for kind, options, _ in [*TRANSCRIBED.values(), (ViTCX, {"seed": 0}, None)]:
        maps = [kind(model).attribute(X, target=C, **options) for model in (theirs, twin)]
        assert_close(*maps, atol=2e-3, rtol=0)
    assert snapshot(theirs) == before


@pytest.mark.parametrize("kind", [GenericAttention, CheferLRP, LeGrad, BeyondIntuition])
def test_multihead_attention_in_either_axis_order(kind):
    twins = TinyViT().double(), TinyViT(batch_first=False, as_tuple=True).double()
    assert_close(*(kind(twin).attribute(X, target=C) for twin in twins))


NO_LRP_RULE = {
    "timm ViT, no class token": "mean",
    "timm BEiT": "mean",
    "timm EVA": "mean",
    "timm EVA-02": "neg",
    "timm MAE": "mean",
    "transformers DINOv2": "mean",
    "transformers CLIP": "mul",
    "open_clip": "matmul",
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_is_explained_unchanged_or_refused_by_name(name):
    architecture = ARCHITECTURES[name]
    outputs = []
    model = architecture.build().eval()
    watched = Wrapped(model, lambda raw: outputs.append(getattr(raw, "logits", raw)) or raw)
    x = images(1, (3, *architecture.size))
    if "Swin" in name or "Ne" in name:
        with pytest.raises(ValueError, match=f"Generic has no rule for {type(model).__name__}"):
            GenericAttention(watched).attribute(x)
        return
    watched(x)
    for kind, options in [(BeyondIntuition, {"form": "token", "n_points": 2}), (LeGrad, {})]:
        assert kind(watched).attribute(x, resolution="layer", **options).max() == 1
    found = GenericAttention(watched).attribute(x, resolution="layer")
    assert (found.shape[2:], found.max()) == (architecture.grid, 1)
    assert_close(outputs[-1], outputs[0], atol=1e-4, rtol=1e-4)  # unfusing changes nothing
    if name in NO_LRP_RULE:
        with pytest.raises(ValueError, match=f"no rule for .*operation '{NO_LRP_RULE[name]}'"):
            CheferLRP(watched).attribute(x)
    else:
        assert CheferLRP(watched).attribute(x).max() == 1
        assert_close(outputs[-1], outputs[0], atol=1e-4, rtol=1e-4)


def test_a_model_that_cuts_the_gradient_is_an_error():
    with pytest.raises(ValueError, match="No gradient flows"):
        GenericAttention(Wrapped(TinyViT(), torch.Tensor.detach)).attribute(images())


def test_legrad_goes_through_an_attention_pooler():
    vit = small_vit(class_token=False, global_pool="map")
    pool, z, total = vit.attn_pool, vit._pos_embed(vit.patch_embed(X)), 0
    for number, block in enumerate(vit.blocks):
        z = block(z)
        keys, values = pool.kv(vit.norm(z)).view(24, 2, 2, 8).permute(1, 2, 0, 3)
        attention = (pool.q(pool.latent).view(2, 1, 8) @ keys.mT / 8**0.5).softmax(-1)
        pooled = pool.proj((attention @ values).flatten())
        score = vit.head(pooled + pool.mlp(pool.norm(pooled)))[C]
        if number >= DEPTH - 2:
            total = total + torch.autograd.grad(score, attention)[0].relu().mean((0, 1))
    found = LeGrad(vit).attribute(X, target=C, normalize=False, resolution="layer")
    assert_close(found[0, 0], total.view(GRID))


def test_fullgrad_plus_is_the_sum_of_its_terms():
    vit, terms = small_vit(), []

    def biased(y, bias):
        terms.append((y, bias))
        return y

    def norm(layer, z):
        spread = (z.var(1, correction=0, keepdim=True) + layer.eps).sqrt().detach()
        return (z - z.mean(1, keepdim=True)) / spread * layer.weight + layer.bias

    def linear(layer, z):
        return biased(layer(z), layer.bias)

    z = vit._pos_embed(vit.patch_embed(X))[0]
    for b in vit.blocks:
        terms.append((z, z))
        qkv = linear(b.attn.qkv, biased(norm(b.norm1, z), b.norm1.bias))
        q, k, v = qkv.view(T, 3, 2, 8).permute(1, 2, 0, 3)
        mixed = (q @ k.mT / 8**0.5).softmax(-1).detach() @ v
        z = z + linear(b.attn.proj, mixed.transpose(0, 1).flatten(1))
        hidden = linear(b.mlp.fc1, biased(norm(b.norm2, z), b.norm2.bias))
        z = z + linear(b.mlp.fc2, hidden * torch.special.ndtr(hidden).detach())
    gradients = torch.autograd.grad(vit.head(norm(vit.norm, z))[0, C], [y for y, _ in terms])
    expected = sum((g * factor).sum(1) for g, (_, factor) in zip(gradients, terms, strict=True))
    found = FullGradPlus(vit).attribute(X, target=C, normalize=False, resolution="layer")
    assert_close(found[0, 0], expected[1:].view(GRID).detach())
