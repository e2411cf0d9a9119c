"""Folders of images: plain, or with a folder per class."""

import re
from collections.abc import Sequence
from pathlib import Path

from .samples import Annotation, Dataset, DatasetClass, Sample, name_below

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
