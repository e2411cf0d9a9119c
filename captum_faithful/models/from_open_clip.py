"""An open_clip model."""

from typing import Any

from ..names import import_extra
from ..tasks.encoders import default_tokenizer
from .loaded import ModelParts, ModelRequest
from .preprocessing import measured


def from_open_clip(request: ModelRequest) -> ModelParts:
    open_clip = import_extra("open_clip")
    if (module := request.network) is None:
        module, tokenizer = _created(open_clip, request)
    else:  # which does not know its name
        tokenizer = default_tokenizer(module)
    config = open_clip.transform.PreprocessCfg(**open_clip.get_model_preprocess_cfg(module))
    transform = open_clip.transform.image_transform_v2(config, is_train=False)
    return ModelParts(module, measured(transform, config.interpolation), tokenizer=tokenizer)


def _created(open_clip: Any, request: ModelRequest) -> tuple[Any, Any]:
    """`ViT-B-32/laion2b_s34b_b79k`, a bare architecture for its first weights, or `hf-hub:...`."""
    name, tag, quick = request.name, None, False
    if ":" not in name:
        name, _, named = name.partition("/")
        if name not in open_clip.list_models():
            raise ValueError(f"open_clip has no model {name!r}. See open_clip.list_pretrained().")
        tag = named or next(iter(open_clip.list_pretrained_tags_by_model(name)), None)
        # open_clip only warns when weights trained with QuickGELU go into a model without it.
        if tag and (named or request.pretrained):
            quick = open_clip.get_pretrained_cfg(name, tag).get("quick_gelu", False)
    wanted = dict.fromkeys(("load_weights", "require_pretrained"), request.pretrained)
    try:
        module = open_clip.create_model(name, tag, force_quick_gelu=quick, **wanted)
    except RuntimeError as error:
        raise ValueError(f"{error} Name weights that exist, or pass a checkpoint.") from error
    return module, open_clip.get_tokenizer(name)
