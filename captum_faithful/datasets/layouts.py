"""This module recognises a data set's layout, and hands the data set to the reader for it.

It reads the two simplest layouts itself: a plain folder of images, and a folder for each class.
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
from .imagenet import is_imagenet, read_imagenet, recognise_variant, validation_folder
from .samples import Annotation, Dataset, DatasetClass, Sample, sample_name
from .voc_and_cub import cub_folder, read_cub, read_voc, voc_folder

# A folder with one of these names holds a split. The first held-out split that exists is read.
_TRAINING_SPLITS = ("train", "training")
_HELD_OUT_SPLITS = ("val", "valid", "validation", "test", "testing")

# FunnyBirds has this file beside its folder "test", which shows that the folder is a split.
_FUNNYBIRDS_TEST_LIST = "dataset_test.json"

# YOLO, COCO and segmentation exports keep all of their images in a folder with such a name.
_NOT_A_CLASS = re.compile(r"images|imgs|jpegimages|(train|val|test)\d{4}", re.IGNORECASE)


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
            By default, the layout is recognised from the files.
        split: The part to read. For VOC it names a list of images, by default "val". For CUB it is
            "train" or, by default, "test". Otherwise it names a folder in the root, by default
            "val" or "test" if there is one. "all" reads every image.
        annotations: ImageNet's CSV file or its folder of XML files, if it lies elsewhere.
        pixel_range: The values for black and white in files of more than 8 bits.

    Raises:
        ValueError: If a list of labels cannot be read. The message names the file, the line and
            the cause.
    """
    root = Path(root).absolute()
    if not root.is_dir():
        remedy = " Unpack an archive first; for one image, use explain." if root.exists() else ""
        raise ValueError(f"There is no folder {root}.{remedy}")
    if annotations is not None:
        annotations = Path(annotations).absolute()
        if not annotations.exists():
            raise ValueError(f"There are no annotations at {annotations}.")

    dataset = _read_layout(root, layout, split, annotations)
    if annotations is not None and not dataset.layout.startswith("imagenet"):
        raise ValueError(
            f"annotations is for ImageNet, but {root} is laid out as {dataset.layout}."
        )
    if not dataset.samples:
        raise ValueError(f"The split {dataset.split!r} of {root} has no images. Try --split all.")
    return replace(dataset, pixel_range=check_pixel_range(pixel_range))


def _read_layout(
    root: Path, layout: str | None, split: str | None, annotations: Path | None
) -> Dataset:
    """Read the data set in the given layout, or else in the one that its files show."""
    if layout is not None:
        check_choice("layout", layout, LAYOUTS)
    elif cub_folder(root):
        layout = "cub"
    elif voc_folder(root):
        layout = "voc"

    if layout == "cub":
        return read_cub(root, split)
    if layout == "voc":
        return read_voc(root, split)
    return _read_image_folders(root, layout, split, annotations)


def _read_image_folders(
    root: Path, layout: str | None, split: str | None, annotations: Path | None
) -> Dataset:
    """Read one of the layouts whose images are found by walking through a folder."""
    folder = _folder_of_split(root, split)
    paths = [path for path in images_in(folder) if not path.name.endswith(FIGURE_SUFFIX)]
    if not paths:
        raise ValueError(f"There are no images in {folder}.")
    if layout is None:
        layout = _recognise_image_folders(root, folder, paths, annotations)

    if layout.startswith("imagenet"):
        dataset = read_imagenet(layout, root, folder, paths, annotations)
        # "val" is ImageNet's default, so naming it must give the same data set as leaving it out.
        return replace(dataset, split=None if split == "val" else split)
    if layout == "class-folders":
        dataset = _read_class_folders(root, folder, paths)
    else:
        samples = [Sample(sample_name(folder, path), path) for path in paths]
        dataset = Dataset("folder", root, samples)
    return replace(dataset, split=None if folder == root else folder.name)


def _recognise_image_folders(
    root: Path, folder: Path, paths: Sequence[Path], annotations: Path | None
) -> str:
    """Return the name of the layout that the paths of the images show."""
    class_folders = _class_folder_names(folder, paths)
    has_custom_classes = len(class_folders) > 1 and annotations is None
    if is_imagenet(paths, has_custom_classes):
        return recognise_variant(root, paths)
    if not class_folders:
        return "folder"
    _check_are_classes(sorted(class_folders), folder, paths)
    return "class-folders"


def _folder_of_split(root: Path, split: str | None) -> Path:
    """Return the folder that holds the images of a split."""
    if split is None:
        return _folder_of_default_split(root)
    if split == "all":
        return root
    if split == "val" and (folder := validation_folder(root)):
        return folder
    if folder := find(root, split):
        return folder
    raise ValueError(f"{root} has no folder {split!r}. Leave the split out, or pass 'all'.")


def _folder_of_default_split(root: Path) -> Path:
    """Return the first held-out folder that has images, or the root if there is none."""
    # A folder named "valid" is a split if there is also a folder "train". Otherwise it may be a
    # class, as in a data set with the classes "valid" and "invalid".
    is_divided_into_splits = find(root, *_TRAINING_SPLITS, _FUNNYBIRDS_TEST_LIST) is not None
    split_names = _HELD_OUT_SPLITS if is_divided_into_splits else ("val",)
    candidates = [validation_folder(root)] + [find(root, name) for name in split_names]
    for folder in candidates:
        # ImageNet's archive of boxes unpacks into a folder "val" that has no images.
        if folder is not None and any(images_in(folder)):
            return folder
    return root


def _read_class_folders(root: Path, folder: Path, paths: Sequence[Path]) -> Dataset:
    if not _class_folder_names(folder, paths):
        raise ValueError(f"{folder} has images outside any class's folder. Move them into one.")
    depth = _class_depth(folder, paths)
    samples = []
    labels = set()
    for path in paths:
        name = sample_name(folder, path)
        label = name.split("/")[depth]
        labels.add(label)
        samples.append(Sample(name, path, Annotation(labels=(label,))))
    # Most models of such data were trained with torchvision's ImageFolder, which sorts the classes.
    classes = {label: DatasetClass(index, label) for index, label in enumerate(sorted(labels))}
    return Dataset("class-folders", root, samples, classes)


def _class_folder_names(folder: Path, paths: Sequence[Path]) -> set[str]:
    """Return the names of the class folders, or an empty set if any image lies outside them."""
    index_in_path = len(folder.parts) + _class_depth(folder, paths)
    if any(len(path.parent.parts) <= index_in_path for path in paths):
        return set()
    return {path.parts[index_in_path] for path in paths}


def _class_depth(folder: Path, paths: Sequence[Path]) -> int:
    """Return 1 for paths such as folder/val/cat/image.png, and 0 for folder/cat/image.png."""
    top_names = {path.parts[len(folder.parts)].lower() for path in paths}
    are_splits = top_names.issubset(_TRAINING_SPLITS + _HELD_OUT_SPLITS)
    return 1 if are_splits else 0


def _check_are_classes(names: Sequence[str], folder: Path, paths: Sequence[Path]) -> None:
    """Raise an error if the subfolders with these names are unlikely to be classes.

    That is so if one has a name such as "images", or if the only one contains several class
    folders, as in folder/pets/cat and folder/pets/dog.
    """
    for name in names:
        if _NOT_A_CLASS.fullmatch(name):
            raise ValueError(
                f"The folder {name!r} in {folder} is no class. YOLO, COCO and segmentation exports "
                "are not read; the layouts are a folder for each class, ImageNet, VOC and CUB. For "
                f"the images without labels, name {name!r} itself as the data set. If it is a "
                'class, pass layout="class-folders" (--layout class-folders).'
            )
    has_single_subfolder = len(names) == 1 and _class_depth(folder, paths) == 0
    if not has_single_subfolder:
        return
    (name,) = names
    if len(_class_folder_names(folder / name, paths)) > 1:
        raise ValueError(
            f"All the images lie in folders below {folder / name}. If those are the classes, name "
            f'that folder. If {name!r} is the one class, pass layout="class-folders" (--layout '
            "class-folders)."
        )
