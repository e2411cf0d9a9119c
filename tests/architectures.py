"""Real architectures with small random weights, and what CoIBA must find in each."""

from functools import partial
from typing import NamedTuple

import timm
import torchvision

from captum_faithful import ZeroShotClassifier

WIDE, SQUARE = (32, 64), (48, 48)


class Architecture(NamedTuple):
    build: object
    size: tuple
    grid: tuple
    n_prefix: int
    first_layer: str
    n_layers: int = 2


def timm_vit(name, n_prefix=1, **options):
    small = {"img_size": WIDE, "patch_size": 8, "embed_dim": 32, "depth": 3, "num_heads": 2}
    build = partial(timm.create_model, name, num_classes=16, **small, **options)
    return Architecture(build, WIDE, (4, 8), n_prefix, "blocks.1.norm1")


def timm_swin(name):
    small = {"embed_dim": 16, "depths": (1, 3, 1), "num_heads": (1, 2, 2), "window_size": 2}
    build = partial(timm.create_model, name, img_size=WIDE, num_classes=16, **small)
    return Architecture(build, WIDE, (4, 8), 0, "layers.1.blocks.0.norm1", 3)


def torchvision_vit():
    model = torchvision.models.VisionTransformer(48, 8, 3, 2, 32, 32, num_classes=16)
    model.heads.head.reset_parameters()  # it starts at zero
    return model


def torchvision_swin():
    return torchvision.models.SwinTransformer([4, 4], 16, [1, 3, 1], [1, 2, 2], [2, 2])


def hugging_face(name, size, **options):
    def build():
        import transformers

        small = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
        vision = {**small, "intermediate_size": 32, "patch_size": 8, "image_size": size, **options}
        given = {"vision_config": vision} if name == "CLIP" else vision
        if name == "Swin":
            given = {"embed_dim": 16, "depths": [1, 3, 1], "num_heads": [1, 2, 2], "window_size": 2}
        config = getattr(transformers, f"{name}Config")(num_labels=16, **given)
        return getattr(transformers, f"{name}ForImageClassification")(config)

    return build


def tiny_clip(size=WIDE):
    import open_clip

    vision = {"image_size": size, "patch_size": 8, "width": 32, "head_width": 16, "layers": 3}
    text = {
        "width": 16,
        "heads": 2,
        "layers": 6,
        "context_length": 33,
    }  # as many tokens, and deeper
    return open_clip.CLIP(16, vision, text).eval()


def zero_shot():
    return ZeroShotClassifier(tiny_clip(), ["a dog", "a cat", "a bird", "a car"])


def small_resnet():
    return timm.create_model(
        "resnet18", channels=(8, 8, 16, 16), num_classes=16, zero_init_last=False
    )


def small_convnext():
    return timm.create_model("convnext_atto", depths=(1, 1, 1, 1), dims=(8, 8, 8, 8))


ARCHITECTURES = {
    "timm ViT": timm_vit("vit_tiny_patch16_224"),
    "timm ViT, no class token": timm_vit(
        "vit_tiny_patch16_224", 0, class_token=False, global_pool="avg"
    ),
    "timm DeiT, distilled": timm_vit("deit_tiny_distilled_patch16_224", 2),
    "timm DeiT3": timm_vit("deit3_small_patch16_224", init_values=1.0),
    "timm BEiT": timm_vit("beit_base_patch16_224"),
    "timm EVA": timm_vit("eva_large_patch14_196"),
    "timm EVA-02": timm_vit("eva02_base_patch14_224"),
    "timm DINO": timm_vit("vit_small_patch16_224.dino"),
    "timm DINOv2, registers": timm_vit("vit_small_patch14_reg4_dinov2", 5, init_values=1.0),
    "timm MAE": timm_vit("vit_base_patch16_224.mae", global_pool="avg"),
    "timm Swin": timm_swin("swin_tiny_patch4_window7_224"),
    "timm SwinV2": timm_swin("swinv2_tiny_window8_256"),
    "torchvision ViT": Architecture(torchvision_vit, SQUARE, (6, 6), 1, "encoder_layer_1.ln_1"),
    "torchvision Swin": Architecture(torchvision_swin, WIDE, (4, 8), 0, "features.3.0.norm1", 3),
    "transformers ViT": Architecture(
        hugging_face("ViT", WIDE), WIDE, (4, 8), 1, "1.layernorm_before"
    ),
    "transformers DINOv2": Architecture(hugging_face("Dinov2", 48), WIDE, (4, 8), 1, "1.norm1"),
    "transformers CLIP": Architecture(hugging_face("CLIP", 48), SQUARE, (6, 6), 1, "1.layer_norm1"),
    "transformers Swin": Architecture(
        hugging_face("Swin", WIDE), WIDE, (4, 8), 0, "1.blocks.0.layernorm_before", 3
    ),
    "open_clip": Architecture(zero_shot, WIDE, (4, 8), 1, "visual.transformer.resblocks.1.ln_1"),
    "timm ResNet": Architecture(small_resnet, (64, 128), (4, 8), 0, "layer3"),
    "timm ConvNeXt": Architecture(small_convnext, (64, 128), (4, 8), 0, "stages.2"),
}  # fmt: skip
