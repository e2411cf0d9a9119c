"""ImageNet's classes and two subsets of them, from the lists that timm ships."""

import pkgutil
from functools import cache

from .samples import DatasetClass

MASKED_LAYOUTS = ("imagenet-a", "imagenet-r")


@cache
def imagenet_classes() -> dict[str, DatasetClass]:
    """By wnid. A model's class is the position among all 1000, not among the folders present."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo("imagenet-1k")
    wnids = sorted(info.label_names())
    return {w: DatasetClass(i, info.label_name_to_description(w)) for i, w in enumerate(wnids)}


@cache
def subset_wnids(layout: str) -> tuple[str, ...]:
    listed = pkgutil.get_data("timm.data", f"_info/{layout.replace('-', '_')}_synsets.txt")
    return tuple(sorted((listed or b"").decode().split()))
