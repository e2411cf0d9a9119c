"""Recognising a data set.

Folders of images: plain, or with a folder per class.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from captum_common.checks import check_choice

from ..images import FIGURE_SUFFIX, PixelRange, check_pixel_range, images_in
from ..limits import LAYOUTS
from .files import find
from .imagenet import guess_layout, is_imagenet, read_imagenet, validation_folder
from .samples import Annotation, Dataset, DatasetClass, Sample, name_below
from .voc_and_cub import cub_folder, read_cub, read_voc, voc_folder

TRAINING = ("train", "training")
HELD_OUT = ("val", "valid", "validation", "test", "testing")
_NO_CLASS = re.compile(r"images|imgs|jpegimages|(train|val|test)\d{4}", re.IGNORECASE)


def has_class_folders(folder: Path, paths: Sequence[Path]) -> bool:
    depth = len(folder.parts) + _class_depth(folder, paths)
    return all(len(path.parts) > depth + 1 for path in paths)


def class_folders_of(folder: Path, paths: Sequence[Path]) -> set[str]:
    """Return the names of the folders that stand where classes would, if every image is in one."""
    if not has_class_folders(folder, paths):
        return set()
    depth = len(folder.parts) + _class_depth(folder, paths)
    return {path.parts[depth] for path in paths}


def check_are_classes(classes: set[str], folder: Path, paths: Sequence[Path]) -> None:
    """Refuse folders that only hold the images of another layout, or that wrap the classes."""
    names = sorted(classes)
    if stray := next(filter(_NO_CLASS.fullmatch, names), None):
        raise ValueError(
            f"The folder {stray!r} in {folder} is no class. YOLO, COCO and segmentation exports "
            "are not read; the layouts are a folder for each class, ImageNet, VOC and CUB. For the "
            f"images without labels, name {stray!r} itself as the data set. If it is a class, pass "
            'layout="class-folders" (--layout class-folders).'
        )
    first = names[0]
    inner = folder / first
    is_only_folder = len(names) == 1 and not _class_depth(folder, paths)
    if is_only_folder and len(class_folders_of(inner, paths)) > 1:
        raise ValueError(
            f"All the images lie in folders below {inner}. If those are the classes, name that "
            f'folder. If {first!r} is the one class, pass layout="class-folders" (--layout '
            "class-folders)."
        )


def _class_depth(folder: Path, paths: Sequence[Path]) -> int:
    """1 if the folders at the top are splits, and the classes lie below them."""
    return int({path.parts[len(folder.parts)].lower() for path in paths} <= {*TRAINING, *HELD_OUT})


def read_plain(root: Path, folder: Path, paths: Sequence[Path]) -> Dataset:
    return Dataset("folder", root, [Sample(name_below(folder, path), path) for path in paths])


def read_class_folders(root: Path, folder: Path, paths: Sequence[Path]) -> Dataset:
    if not has_class_folders(folder, paths):
        raise ValueError(f"{folder} has images outside any class's folder. Move them into one.")
    names = [name_below(folder, path) for path in paths]
    depth = _class_depth(folder, paths)
    labels = [name.split("/")[depth] for name in names]
    samples = [Sample(n, p, Annotation((c,))) for n, p, c in zip(names, paths, labels, strict=True)]
    # As torchvision's ImageFolder numbers them, which is how most models on such data were trained.
    classes = {label: DatasetClass(i, label) for i, label in enumerate(sorted(set(labels)))}
    return Dataset("class-folders", root, samples, classes)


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
