"""CoIBA's maps for two classes of one photo, on ViT-B."""

import argparse
from pathlib import Path

from captum_coiba import CoIBA
from captum_faithful import load_model, read_image, sample_photo
from captum_faithful.cli.explain import Entry, draw_png
from captum_faithful.models.loaded import find_class


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the PNG file to write")
    parser.add_argument("--photo", type=Path, default=sample_photo("coffee"))
    parser.add_argument("--classes", nargs=2, default=["espresso", "ladle"])
    arguments = parser.parse_args()
    model, photo = load_model("vit-base", device="cpu"), read_image(arguments.photo)
    coiba, entries = CoIBA(model.module), []
    for name in arguments.classes:
        target = find_class(name, model.class_names)
        record = coiba.explain(model.preprocess(photo), target=target, seed=0)
        entries.append(Entry(record._row(0), model.pixels(photo), name, model.name))
    arguments.out.write_bytes(draw_png(entries))


if __name__ == "__main__":
    main()
