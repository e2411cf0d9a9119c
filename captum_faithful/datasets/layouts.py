"""Recognising a data set."""

import os
from dataclasses import replace
from pathlib import Path

from captum_common.checks import check_choice

from ..images import FIGURE_SUFFIX, PixelRange, check_pixel_range, images_in
from ..limits import LAYOUTS
from .cub import cub_folder, read_cub
from .finding import find
from .folders import (
    HELD_OUT,
    TRAINING,
    check_are_classes,
    class_folders_of,
    read_class_folders,
    read_plain,
)
from .imagenet import guess_layout, is_imagenet, read_imagenet, validation_folder
from .samples import Dataset
from .voc import read_voc, voc_folder


def read_dataset(
    root: str | os.PathLike[str],
    *,
    layout: str | None = None,
    split: str | None = None,
    annotations: str | os.PathLike[str] | None = None,
    pixel_range: PixelRange = None,
) -> Dataset:
    """List a data set's images, with their labels and boxes.

    Args:
        root: The data set's folder.
        layout: "folder", "class-folders", "imagenet", "imagenet-a", "imagenet-r", "voc" or "cub".
            None recognises it.
        split: VOC's list ("val"), CUB's part ("test"), or a folder in the root ("val" or "test",
            if there is one). "all" is every image.
        annotations: ImageNet's CSV file or folder of XML files, if it lies elsewhere.
        pixel_range: The values for black and white in files of more than 8 bits.

    Raises:
        ValueError: With the file, the line and the cause, if a list of labels cannot be read.
    """
    root = Path(root).absolute()
    given = None if annotations is None else Path(annotations).absolute()
    if not root.is_dir():
        remedy = " Unpack an archive first; for one image, use explain." if root.exists() else ""
        raise ValueError(f"There is no folder {root}.{remedy}")
    if given is not None and not given.exists():
        raise ValueError(f"There are no annotations at {given}.")
    if layout is None:
        layout = "cub" if cub_folder(root) else "voc" if voc_folder(root) else None
    else:
        check_choice("layout", layout, LAYOUTS)
    if layout in ("cub", "voc"):
        dataset = (read_cub if layout == "cub" else read_voc)(root, split)
    else:
        dataset = _read_folders(root, layout, split, given)
    if given is not None and not dataset.layout.startswith("imagenet"):
        raise ValueError(
            f"annotations is for ImageNet, but {root} is laid out as {dataset.layout}."
        )
    if not dataset.samples:
        raise ValueError(f"The split {dataset.split!r} of {root} has no images. Try --split all.")
    return replace(dataset, pixel_range=check_pixel_range(pixel_range))


def _read_folders(
    root: Path, layout: str | None, split: str | None, annotations: Path | None
) -> Dataset:
    folder = _split_folder(root, split)
    paths = [path for path in images_in(folder) if not path.name.endswith(FIGURE_SUFFIX)]
    if not paths:
        raise ValueError(f"There are no images in {folder}.")
    classes = class_folders_of(folder, paths)
    if layout is None and is_imagenet(paths, len(classes) > 1 and annotations is None):
        layout = guess_layout(root, paths)
    if layout is not None and layout.startswith("imagenet"):
        dataset = read_imagenet(layout, root, folder, paths, annotations)
        return replace(dataset, split=None if split == "val" else split)
    if layout is None and classes:
        check_are_classes(classes, folder, paths)
    by_class = bool(classes) if layout is None else layout == "class-folders"
    dataset = (read_class_folders if by_class else read_plain)(root, folder, paths)
    return replace(dataset, split=None if folder == root else folder.name)


def _split_folder(root: Path, split: str | None) -> Path:
    if split == "all":
        return root
    kaggle = validation_folder(root)
    if split is not None:
        if folder := (kaggle if split == "val" else None) or find(root, split):
            return folder
        raise ValueError(f"{root} has no folder {split!r}. Leave the split out, or pass 'all'.")
    # "valid" beside "invalid" is a class; beside "train" it is a split.
    names = HELD_OUT if find(root, *TRAINING, "dataset_test.json") else HELD_OUT[:1]
    folders = filter(None, (kaggle, *(find(root, name) for name in names)))
    # ImageNet's archive of boxes unpacks into a val/ without images.
    return next((folder for folder in folders if next(images_in(folder), None)), root)
