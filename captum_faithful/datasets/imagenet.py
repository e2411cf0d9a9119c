"""ImageNet's validation set in each of its layouts, and ImageNet-A and -R."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from .finding import find, xml_files_in
from .imagenet_classes import MASKED_LAYOUTS, imagenet_classes, subset_wnids
from .imagenet_labels import IMAGE_ID, WNID, image_number, read_csv, read_devkit, read_label_list
from .samples import Annotation, Dataset, DatasetClass, Sample, name_below
from .xml_boxes import read_xml

_KAGGLE = "ILSVRC/Data/CLS-LOC/val"
_DEVKIT = "ILSVRC2012_validation_ground_truth.txt"
_TABLES = (
    *("LOC_val_solution.csv", "val.txt"),
    *(f"{place}/{_DEVKIT}" for place in ("ILSVRC2012_devkit_t12/data", "devkit/data", "data", "")),
)
_XML_FOLDERS = ("ILSVRC/Annotations/CLS-LOC/val", "Annotations/CLS-LOC/val")
_NOT_VALIDATION = ("train", "test", "ilsvrc2012_img_train", "ilsvrc2012_img_test")


def validation_folder(root: Path) -> Path | None:
    """Where Kaggle's layout keeps the images."""
    return find(root, _KAGGLE, _KAGGLE.partition("/")[2], "CLS-LOC/val", "ILSVRC2012_img_val")


def is_imagenet(paths: Sequence[Path], has_own_classes: bool) -> bool:
    """Whether most images are named as in the validation set, or lie in a class's folder."""

    def is_imagenets(path: Path) -> bool:
        # Photos that somebody has sorted into classes of their own keep their old names.
        return bool(_wnid_of(path) or (IMAGE_ID.search(path.name) and not has_own_classes))

    return 2 * sum(map(is_imagenets, paths)) > len(paths)


def guess_layout(root: Path, paths: Sequence[Path]) -> str:
    """Nothing in a part of ImageNet-A says what it is, except the folder's name and README."""
    present = {_wnid_of(path) for path in paths}
    readme = find(root, "README.txt")
    clues = [root.resolve().name, *paths[0].parts[len(root.parts) : -2]]
    if readme is not None:
        with readme.open(errors="replace") as file:
            clues += re.findall("imagenet-[ar](?![a-z])", file.read(4000).lower())[:1]
    for layout in MASKED_LAYOUTS:
        pattern = f"(?<![a-z])imagenet[-_ ]?{layout[-1]}(?![a-z])"
        if present == set(subset_wnids(layout)) or re.search(pattern, " ".join(clues).lower()):
            return layout
    return "imagenet"


def read_imagenet(
    layout: str, root: Path, folder: Path, paths: Sequence[Path], annotations: Path | None
) -> Dataset:
    classes = imagenet_classes()
    if layout in MASKED_LAYOUTS:
        classes = {w: DatasetClass(i, classes[w].name) for i, w in enumerate(subset_wnids(layout))}
    if stray := next((path for path in paths if (w := _wnid_of(path)) and w not in classes), None):
        raise ValueError(
            f"{stray} is of a class that {layout} does not have. If this is another data set, "
            "say which with --layout."
        )
    has_ids = annotations or any(IMAGE_ID.search(path.name) for path in paths)
    table, xml = _annotations(root, folder, annotations) if has_ids else ({}, {})
    samples, has_boxes = [], False
    for path in paths:
        key = image_number(path.name) if IMAGE_ID.search(path.name) else -1
        listed = table.get(key, Annotation())
        has_boxes |= key in xml or bool(listed.boxes)
        source = partial(_joined, _wnid_of(path), listed, xml.get(key))
        samples.append(Sample(name_below(folder, path), path, source))
    return Dataset(layout, root, samples, classes, has_boxes=has_boxes)


def _wnid_of(path: Path) -> str | None:
    """From the folder, or from the end of the name as in Hugging Face's archives."""
    for text in (path.parent.name, path.stem.rpartition("_")[2]):
        if WNID.fullmatch(text) and text.lower() in imagenet_classes():
            return text.lower()
    return None


def _annotations(
    root: Path, folder: Path, given: Path | None
) -> tuple[Mapping[int, Annotation], Mapping[int, Path]]:
    if given is not None:
        table, xml = ({}, _xml_by_image([given])) if given.is_dir() else (_read_table(given), {})
        if not table and not xml:
            raise ValueError(f"{given} holds no XML files named like ILSVRC2012_val_00000001.xml.")
        return table, xml
    # The root may be the images' own folder, so look where Kaggle's layout would have its top.
    above = folder.resolve().parents
    tops = [root, *(top for top in above[:4] if top == above[0] or validation_folder(top))]
    listed = next(filter(None, (find(top, *_TABLES) for top in tops)), None)
    official = next(filter(None, (find(top, *_XML_FOLDERS) for top in tops)), None)
    folders = [official] if official else _unpacked_anywhere(root)
    xml = _xml_by_image(folders) | _xml_by_image([root], recursive=False)
    return {} if listed is None else _read_table(listed), xml


def _unpacked_anywhere(root: Path) -> list[Path]:
    folders = (entry for entry in sorted(root.iterdir()) if entry.is_dir())
    return [folder for folder in folders if folder.name.lower() not in (*_NOT_VALIDATION, "ilsvrc")]


def _xml_by_image(folders: Sequence[Path], recursive: bool = True) -> dict[int, Path]:
    files = (path for folder in folders for path in xml_files_in(folder, recursive))
    return {image_number(path.name): path for path in files if IMAGE_ID.search(path.name)}


def _read_table(path: Path) -> Mapping[int, Annotation]:
    if path.name.lower() == _DEVKIT.lower():
        return read_devkit(path)
    return read_label_list(path) if path.name.lower() == "val.txt" else read_csv(path)


def _joined(wnid: str | None, listed: Annotation, xml: Path | None) -> Annotation:
    """XML is preferred, since it says which size its boxes are for."""
    annotation = listed if xml is None else read_xml(xml, first_pixel=0)
    labels = tuple(dict.fromkeys(filter(None, (wnid, *listed.labels, *annotation.labels))))
    if len(labels) > 1:
        raise ValueError(
            f"The image's folder, name and annotations disagree on its class: {labels}."
        )
    if labels and labels[0] not in imagenet_classes():
        raise ValueError(f"{xml} names the class {labels[0]!r}, which is no wnid of ImageNet-1k.")
    return annotation._replace(labels=labels)
