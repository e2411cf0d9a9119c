"""An open_clip model by name."""

from PIL import Image

from captum_common.normalisation import IMAGENET, make_normalisation

from ..extras import import_extra
from .parts import ModelParts, ModelRequest
from .preprocessing import Preprocessing


def from_open_clip(request: ModelRequest) -> ModelParts:
    """`ViT-B-32/laion2b_s34b_b79k`, a bare architecture for its first weights, or `hf-hub:...`."""
    open_clip = import_extra("open_clip")
    name, tag = request.name, None
    if ":" not in name:
        name, _, tag = name.partition("/")
        if name not in open_clip.list_models():
            raise ValueError(f"open_clip has no model {name!r}. See open_clip.list_pretrained().")
        tag = tag or next(iter(open_clip.list_pretrained_tags_by_model(name)), None)
        if tag is None and request.pretrained:
            raise ValueError(f"open_clip has no weights for {name!r}. Pass a checkpoint.")
    # open_clip only warns when weights trained with QuickGELU go into a model without it.
    quick = bool(tag and open_clip.get_pretrained_cfg(name, tag).get("quick_gelu"))
    module = open_clip.create_model(
        name, tag, load_weights=request.pretrained, force_quick_gelu=quick
    )
    config = open_clip.get_model_preprocess_cfg(module)
    size = config["size"]
    size = (size, size) if isinstance(size, int) else tuple(size)
    preprocessing = Preprocessing(
        size,
        size if config.get("resize_mode") == "squash" else min(size),
        Image.Resampling[config.get("interpolation", "bicubic").upper()],
        make_normalisation(config["mean"], config["std"], IMAGENET),
    )
    return ModelParts(module, preprocessing, tokenizer=open_clip.get_tokenizer(name))
