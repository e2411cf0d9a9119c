"""Recognising data sets, and reading their annotations as people save them."""

import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layouts import (
    CSV,
    FIRST,
    GOLDFISH,
    SECOND,
    STINGRAY,
    TENCH,
    TISSUE,
    cub,
    kaggle,
    photo,
    photos,
    voc,
    write,
    xml,
    xml_object,
)
from PIL import Image, ImageDraw
from scipy.io import savemat

from captum_faithful import read_dataset
from captum_faithful.datasets import Annotation, Box
from captum_faithful.datasets.imagenet import imagenet_classes, subset_wnids
from captum_faithful.datasets.matching import match_classes
from captum_faithful.datasets.samples import boxes_in_input, looks_resized
from captum_faithful.models.preprocessing import plain

IMAGENET_NAMES = [entry.name for entry in imagenet_classes().values()]
BOXES = [[(GOLDFISH, 4, 2, 20, 12)], [(TISSUE, 0, 0, 10, 10), (TISSUE, 20, 5, 40, 30)]]


def numbered(n):
    return [f"class {index}" for index in range(n)]


def labels(dataset, names=IMAGENET_NAMES):
    indices = match_classes(dataset, names).indices
    return [indices.get(sample.annotation().labels[0]) for sample in dataset.samples]


def boxes(dataset):
    return [list(sample.annotation().boxes) for sample in dataset.samples]


def contents(root, **options):
    dataset = read_dataset(root, **options)
    return [(sample.name, sample.annotation()) for sample in dataset.samples]


def write_imagenet_xml(folder):
    write(folder / f"{FIRST}.xml", xml(xml_object(GOLDFISH, (4, 2, 19, 11))))
    both = (xml_object(TISSUE, corners) for corners in ((0, 0, 9, 9), (20, 5, 39, 29)))
    write(folder / f"{SECOND}.XML", xml(*both))


@pytest.mark.parametrize("below", ["", "ILSVRC", "ILSVRC/Data/CLS-LOC/val"])
def test_kaggles_layout_from_any_level(tmp_path, below):
    dataset = read_dataset(kaggle(tmp_path) / below)
    assert (dataset.layout, labels(dataset), boxes(dataset)) == ("imagenet", [1, 999], BOXES)


@pytest.mark.parametrize(
    ("images", "annotations"),
    [
        ([f"{FIRST}.JPEG", f"{SECOND}.JPEG"], "val"),
        ([f"val/{FIRST}.JPEG", f"val/{SECOND}.jpg"], "val"),
        ([f"val/{GOLDFISH}/{FIRST}.JPEG", f"val/{TISSUE}/{SECOND}.JPEG"], "bbox/val"),
        ([f"{GOLDFISH}/{FIRST}.JPEG", f"{TISSUE}/{SECOND}.JPEG"], None),
        ([f"{FIRST}_{GOLDFISH}.JPEG", f"{SECOND}_{TISSUE}.JPEG"], None),
    ],
)
def test_imagenets_other_layouts(tmp_path, images, annotations):
    root = tmp_path / "root"
    for name in images:
        photo(root / name)
    write_imagenet_xml(root / annotations if annotations else tmp_path / "far/away")
    dataset = read_dataset(root)
    assert labels(dataset) == [1, 999]
    assert dataset.has_boxes == bool(annotations)
    given = None if annotations else tmp_path / "far"
    assert boxes(read_dataset(root, annotations=given)) == BOXES


def test_the_devkit_and_caffes_list(tmp_path):
    photo(tmp_path / f"{SECOND}.JPEG")
    data = tmp_path / "ILSVRC2012_devkit_t12/data"
    truth = write(data / "ILSVRC2012_validation_ground_truth.txt", "1\n2\n" * 25_000)
    with pytest.raises(ValueError, match=r"meta\.mat"):
        read_dataset(tmp_path)
    synsets = np.array([(1, TISSUE), (2, GOLDFISH)], [("ILSVRC2012_ID", "O"), ("WNID", "O")])
    savemat(data / "meta.mat", {"synsets": synsets})
    assert labels(read_dataset(tmp_path)) == [1]
    write(truth, "2\n")
    with pytest.raises(ValueError, match="keep the whole file"):
        read_dataset(tmp_path)
    write(tmp_path / "val.txt", f"{FIRST}.JPEG 65\n{SECOND}.JPEG 970\n")
    assert labels(read_dataset(tmp_path)) == [970]


def test_sources_that_disagree_fail_their_image(tmp_path):
    photo(tmp_path / "val" / TENCH / f"{FIRST}.JPEG")
    write(tmp_path / "LOC_val_solution.csv", CSV)
    with pytest.raises(ValueError, match="disagree"):
        contents(tmp_path)


def test_imagenet_a_and_r(tmp_path):
    photo(tmp_path / "imagenet-a" / STINGRAY / "0.000116_digital clock _ digital clock_0.86.jpg")
    part = read_dataset(tmp_path / "imagenet-a")
    assert (part.layout, labels(part), labels(part, numbered(200))) == ("imagenet-a", [6], [0])
    for wnid in subset_wnids("imagenet-r"):
        write(tmp_path / "renditions" / wnid / "art_1.jpg", "")
    whole = read_dataset(tmp_path / "renditions")
    assert (whole.layout, labels(whole)[:4]) == ("imagenet-r", [1, 2, 4, 6])
    assert len({sample.name for sample in whole.samples}) == 200
    with pytest.raises(ValueError, match="imagenet-a does not have"):
        read_dataset(tmp_path / "renditions", layout="imagenet-a")


def test_voc(tmp_path):
    folder = voc(tmp_path)
    expected = [[("person", 0, 0, 20, 30), ("dog", 20, 0, 40, 10.5)], [("cat", 10, 10, 30, 20)]]
    assert boxes(read_dataset(tmp_path)) == boxes(read_dataset(folder)) == expected
    assert labels(read_dataset(tmp_path), numbered(20)) == [14, 7]
    assert [len(read_dataset(folder, split=s).samples) for s in ("dog_val", "all")] == [1, 3]
    with pytest.raises(ValueError, match=r"no ImageSets/Main/test\.txt"):
        read_dataset(folder, split="test")


def test_cub(tmp_path):
    cub(tmp_path)
    dataset = read_dataset(tmp_path)
    assert boxes(dataset) == [[("1", 0, 3, 20, 13)], [("3", 10, 5, 45, 25)]]
    assert labels(dataset, numbered(200)) == [0, 2]
    assert labels(dataset, ["sooty albatross", "002.Laysan_Albatross", "Black-Albatross"]) == [2, 0]
    assert [name for name, _ in contents(tmp_path, split="train")] == ["003.Sooty_Albatross/c.jpg"]


@pytest.mark.parametrize(
    ("folders", "names", "expected"),
    [
        (["cat", "dog"], ["Dog", "bird", "cat"], [2, 0]),
        (["goldfish", "tench"], IMAGENET_NAMES, [1, 0]),
        (["cat", "dog"], ["a photo of a cat", "a photo of a dog"], [0, 1]),
        (["cat", "dog"], ["a photo of a dog", "a photo of a cat"], [None, None]),
        (["cat", "dog"], ["healthy", "sick"], [None, None]),
        (["cat", "dog"], numbered(3), [None, None]),
        (["10", "2"], IMAGENET_NAMES, [None, None]),
        (["10", "2"], numbered(20), [10, 2]),
        (["1", "2"], numbered(2), [0, 1]),
        (sorted(map(str, range(11))), list("abcdefghijk"), [0, 1, 10, *range(2, 10)]),
        (list("abcdefghij"), [f"{c}!" for c in "bacdefghij"], [None] * 10),
    ],
)
def test_class_folders_against_a_models_classes(tmp_path, folders, names, expected):
    photos(tmp_path / "train", 1, ["other"])
    photos(tmp_path / "val", len(folders), folders)
    dataset = read_dataset(tmp_path)
    assert labels(dataset, names) == expected
    assert ("not the model's" in (match_classes(dataset, names).note or "")) == (None in expected)


def test_a_plain_folder_and_imagenet_models_of_other_libraries(tmp_path):
    photos(tmp_path / "plain", 2, ["", "holiday"])
    assert contents(tmp_path / "plain") == [
        ("0.png", Annotation()),
        ("holiday/1.png", Annotation()),
    ]
    dataset = read_dataset(kaggle(tmp_path / "imagenet"))
    short = [name.partition(",")[0] for name in IMAGENET_NAMES]
    assert labels(dataset, short) == labels(dataset, numbered(1000)) == [1, 999]
    assert labels(dataset, ["background", *short]) == [2, 1000]
    assert labels(dataset, short[::-1]) == [998, 0]
    assert labels(dataset, [TISSUE, GOLDFISH]) == labels(dataset, numbered(2))[::-1] == [1, 0]
    assert labels(dataset, ["cat", "dog"]) == [None, None]


AS_SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n"),
    "no last line end": str.rstrip,
}
IN_A_SPREADSHEET = {
    **{f"separator {s!r}": lambda text, s=s: re.sub("[ ,]", s, text) for s in ",;\t"},
    "empty cells": lambda text: text.replace(" ", ";").replace("\n", ";;\n;;;\n"),
    "quoted": lambda text: re.sub(r"(?m)^(.+)$", r'"\1"', text),
    "title": lambda text: f"My annotations\n\n{text}",
    "decimal commas": lambda text: re.sub(r"\.0\b", ",0", text.replace(" ", ";")),
}


@pytest.mark.parametrize("name", AS_SAVED | IN_A_SPREADSHEET)
def test_tables_as_people_save_them(tmp_path, name):
    change = (AS_SAVED | IN_A_SPREADSHEET)[name]
    assert contents(cub(tmp_path / "changed", change)) == contents(cub(tmp_path / "clean"))
    write(kaggle(tmp_path / "in") / "LOC_val_solution.csv", change(CSV))
    assert boxes(read_dataset(tmp_path / "in")) == BOXES


@pytest.mark.parametrize(
    "change",
    [*AS_SAVED.values(), lambda t: t.upper().replace("XML V", "xml v").replace("ERSION", "ersion")],
)
def test_voc_as_people_save_it(tmp_path, change):
    folder = voc(tmp_path)
    expected = contents(folder)
    for path in [*folder.rglob("*.xml"), *folder.rglob("*.txt")]:
        write(path, change(path.read_text()))
    assert contents(folder) == expected


def test_further_columns(tmp_path):
    header, second, first = CSV.splitlines()
    write(
        kaggle(tmp_path) / "LOC_val_solution.csv", f',{header},note\n0,{second},"a, 5"\n1,{first},'
    )
    assert boxes(read_dataset(tmp_path)) == BOXES


@pytest.mark.parametrize("row", [r'\1; "\2"', r'"\1\t\2";;'])
def test_quotes_and_empty_cells_are_no_part_of_a_name(tmp_path, row):
    folder = cub(tmp_path / "changed")
    write(folder / "classes.txt", re.sub(r"(\d) (.+)", row, (folder / "classes.txt").read_text()))
    assert read_dataset(folder).classes == read_dataset(cub(tmp_path / "clean")).classes


def test_letter_case(tmp_path):
    write(kaggle(tmp_path / "in") / "LOC_val_solution.csv", CSV.swapcase())
    assert boxes(read_dataset(tmp_path / "in")) == BOXES
    assert contents(cub(tmp_path / "upper", str.upper)) == contents(cub(tmp_path / "clean"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CSV.replace("19 11", "19"), "line 3"),
        (CSV.replace("4 2 19", "19 2 4"), "line 3"),
        (CSV.replace("4 2", "4,5 2"), "line 3"),
        (CSV.replace(TISSUE, "n00000000"), "line 2"),
        (CSV.replace(SECOND, "2"), "line 2"),
        (CSV + "total,2\n", "line 4"),
        (CSV.encode("utf-16"), "not UTF-8"),
        ("ImageId,PredictionString\n", "no rows"),
    ],
)
def test_a_csv_that_cannot_be_read_names_the_cause(tmp_path, text, words):
    write(kaggle(tmp_path) / "LOC_val_solution.csv", text)
    with pytest.raises(ValueError, match=words):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("2 0.0 3.0", "2 0.0", "bounding_boxes.txt, line 1"),
        ("7 10.0", "7 nan", "line 2"),
        ("7 10.0", "7 1,000", "line 2"),
        ("7 3\n", "", "no row for the image 7"),
        ("7 3\n", "7 3\n7 1\n", "second, different row"),
        ("7 3\n", "7 4\n", "class 4 is not in"),
        ("7 003.", "7 ../../003.", "lies outside"),
    ],
)
def test_cub_files_that_cannot_be_read_name_the_cause(tmp_path, old, new, words):
    with pytest.raises(ValueError, match=words):
        read_dataset(cub(tmp_path, lambda text: text.replace(old, new)))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('<!DOCTYPE a [<!ENTITY x "cat">]><annotation>&x;</annotation>', "entities"),
        ('<!DOCTYPE a [<!ENTITY x SYSTEM "other.txt">]><annotation>&x;</annotation>', "entities"),
        ("<annotation><object>", "no element found"),
        ("<html/>", "not <annotation>"),
        (xml(xml_object("cat", (1, 1, "", 4))), "no <xmax>"),
        (xml(xml_object("cat", (9, 1, 2, 4))), "ends before it starts"),
        (xml() + " " * 2_000_000, "limit of 2 MB"),
    ],
    ids=range(7),
)
def test_xml_that_cannot_be_read_concerns_its_image_alone(tmp_path, text, words):
    write(voc(tmp_path) / "Annotations/2008_01.xml", text)
    bad, good = read_dataset(tmp_path).samples
    assert good.annotation().labels == ("cat",)
    with pytest.raises(ValueError, match=words):
        bad.annotation()


def test_an_oversized_table_is_refused(tmp_path):
    with (kaggle(tmp_path) / "LOC_val_solution.csv").open("r+b") as file:
        file.truncate(64_000_001)
    with pytest.raises(ValueError, match="limit of 64 MB"):
        read_dataset(tmp_path)


@given(
    width=st.integers(60, 200),
    height=st.integers(60, 200),
    resize=st.sampled_from([64, 80, (48, 64)]),
    shrunk=st.sampled_from([1, 2]),
)
def test_a_box_lands_where_its_pixels_do(width, height, resize, shrunk):
    preprocessing, image = plain((48, 64), resize), Image.new("RGB", (width, height))
    corners = (width // 5, height // 3, width // 2 + 5, height - 9)
    ImageDraw.Draw(image).rectangle((*corners[:2], corners[2] - 1, corners[3] - 1), "white")
    box = Box("cat", *(shrunk * corner for corner in corners))
    annotation = Annotation(("cat",), (box,), (shrunk * width, shrunk * height))
    (seen,) = boxes_in_input(annotation, image.size, preprocessing)
    rows, columns = (preprocessing.pixels(image)[0] > 0.5).nonzero().T
    found = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    assert np.allclose(seen, found, atol=0.75)


def test_boxes_that_are_cropped_away_or_for_a_turned_image():
    both = Annotation(("a",), (Box("a", 0, 0, 9, 50), Box("a", 50, 0, 100, 50)), (100, 50))
    (seen,) = boxes_in_input(both, (100, 50), plain((50, 50), 50))
    assert seen == pytest.approx((25, 0, 50, 50), abs=0.05)
    with pytest.raises(ValueError, match="EXIF rotation"):
        boxes_in_input(both, (50, 100), plain())


def test_resized_copies_are_noticed(tmp_path):
    for root in (kaggle(tmp_path / "imagenet"), cub(tmp_path / "cub")):
        assert not looks_resized(read_dataset(root))
        for sample in read_dataset(root).samples:
            photo(sample.path, size=(12, 9))
        assert looks_resized(read_dataset(root))


def test_splits_are_not_classes(tmp_path):
    for split in ("Training", "Testing"):
        photos(tmp_path / split, 2, ["cat", "dog"])
    assert [name for name, _ in contents(tmp_path)] == ["cat/0.png", "dog/1.png"]
    assert labels(read_dataset(tmp_path, split="all"), ["dog", "cat"]) == [1, 0, 1, 0]


def test_the_real_samples(data):
    imagenet = read_dataset(data / "imagenet")
    from_csv = read_dataset(data / "imagenet", annotations=data / "imagenet/LOC_val_solution.csv")
    assert boxes(imagenet) == boxes(from_csv)
    assert labels(imagenet)[0] == 65
    assert len(set(labels(imagenet))) == 200
    pascal = read_dataset(data / "voc2012")
    assert len({box.label for listed in boxes(pascal) for box in listed}) == 20
    assert len(read_dataset(data / "cub", split="all").samples) == 78
