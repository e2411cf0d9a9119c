"""Small data sets on disk, in each layout."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from captum_faithful.funnybirds.layout import COLOURS, PART_SUBSETS, PARTS

FIXTURES = Path(__file__).with_name("fixtures")
TENCH, GOLDFISH, STINGRAY, TISSUE = "n01440764", "n01443537", "n01498041", "n15075141"
CSV = f"""ImageId,PredictionString
ILSVRC2012_val_00000002,{TISSUE} 0 0 9 9 {TISSUE} 20 5 39 29 
ILSVRC2012_val_00000001,{GOLDFISH} 4 2 19 11 
"""  # noqa: W291
FIRST, SECOND = "ILSVRC2012_val_00000001", "ILSVRC2012_val_00000002"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def photo(path, seed=0, size=(40, 30)):
    path.parent.mkdir(parents=True, exist_ok=True)
    cells = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    Image.fromarray(cells).resize(size, Image.Resampling.BICUBIC).save(path, "PNG")
    return path


def photos(folder, n=6, classes=("",)):
    for number in range(n):
        photo(folder / classes[number % len(classes)] / f"{number}.png", number)
    return folder


def xml_object(name, corners, more=""):
    tags = zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    box = "".join(f"<{tag}>{value}</{tag}>" for tag, value in sorted(tags))
    return f"<name>{name}</name>{more}<bndbox>{box}</bndbox>"


def xml(*objects, size=(40, 30)):
    listed = "".join(f"\n<object>{entry}</object>" for entry in objects)
    sizes = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f'<?xml version="1.0"?>\n<annotation>{sizes}{listed}\n</annotation>\n'


def kaggle(root):
    for seed, name in enumerate((FIRST, SECOND)):
        photo(root / "ILSVRC/Data/CLS-LOC/val" / f"{name}.JPEG", seed)
    photo(root / "ILSVRC/Data/CLS-LOC/train" / TENCH / f"{TENCH}_1.JPEG")
    write(root / "LOC_val_solution.csv", CSV)
    return root


def voc(root):
    folder = root / "VOCdevkit/VOC2012"
    head = f"<part>{xml_object('head', (2, 2, 3, 3))}</part>"
    objects = {
        "2008_01": [
            xml_object("person", (1, 1, 20, 30), head),
            xml_object("dog", (21, 1, 40, 10.5)),
        ],
        "2008_02": [
            xml_object("cat", (11, 11, 30, 20), "<difficult>0</difficult>"),
            xml_object("cow", (1, 1, 5, 5), "<difficult>1</difficult>"),
        ],
        "2008_03": [xml_object("bus", (1, 1, 5, 5))],
    }
    for seed, (name, listed) in enumerate(objects.items()):
        photo(folder / "JPEGImages" / f"{name}.jpg", seed)
        write(folder / "Annotations" / f"{name}.xml", xml(*listed))
    write(folder / "ImageSets/Main/val.txt", "2008_01\n2008_02\n")
    write(folder / "ImageSets/Main/dog_val.txt", "2008_01  1\n2008_02 -1\n")
    return folder


CUB = {
    "images.txt": "7 003.Sooty_Albatross/b.jpg\n2 001.Black_Albatross/a.jpg\n"
    "9 003.Sooty_Albatross/c.jpg\n",
    "classes.txt": "1 001.Black_Albatross\n2 002.Laysan_Albatross\n3 003.Sooty_Albatross\n",
    "image_class_labels.txt": "2 1\n7 3\n9 3\n",
    "train_test_split.txt": "2 0\n7 0\n9 1\n",
    "bounding_boxes.txt": "2 0.0 3.0 20.0 10.0\n7 10.0 5.0 35.0 20.0\n9 1.0 1.0 2.0 2.0\n",
}


def cub(root, change=lambda text: text):
    for name, text in CUB.items():
        write(root / "CUB_200_2011" / name, change(text))
    for seed, line in enumerate(CUB["images.txt"].splitlines()):
        photo(root / "CUB_200_2011/images" / line.split()[1], seed)
    return root / "CUB_200_2011"


# Each class's variant of beak, eye, foot, tail and wing. The last is the one that is drawn.
VARIANTS = [(0, 0, 1, 1, 1), (1, 1, 0, 1, 0), (0, 0, 0, 0, 0)]
CLASSES = [dict(zip(PARTS, variants, strict=True)) for variants in VARIANTS]


def cell(k):
    """Where the five parts lie, and then the two background objects."""
    return slice(4, 8), slice(4 + 12 * k, 8 + 12 * k)


def draw(path, colours):
    pixels = np.zeros((12, 84, 4), np.uint8) + np.uint8([0, 0, 0, 255])
    for k, colour in colours.items():
        pixels[(*cell(k), slice(3))] = colour
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def funnybirds(root):
    listed = [{"class_idx": index, "parts": parts} for index, parts in enumerate(CLASSES)]
    write(root / "classes.json", json.dumps(listed))
    write(root / "dataset_test.json", json.dumps([{"class_idx": 2, "bg_objects": "3,3,"}]))
    shown = dict.fromkeys(range(7), (255, 0, 0))
    colours = [*(c[0] for c in COLOURS.values()), (204, 204, 204), (204, 204, 205)]
    draw(root / "test/2/000000.png", shown)
    draw(root / "test_part_map/2/000000.png", dict(enumerate(colours)))
    changed = root / "test_interventions/2/000000"
    for kept in PART_SUBSETS:
        left = {k: red for k, red in shown.items() if k > 4 or PARTS[k] in kept}
        draw(changed / f"body_{'_'.join(sorted(kept))}.png", left)
    for k in (0, 1):
        left = {place: red for place, red in shown.items() if place != 5 + k}
        draw(changed / f"background_interventions/{k}.png", left)
    return root
