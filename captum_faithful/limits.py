"""What can be read, kept apart so that `--help` can state it without importing much."""

LAYOUTS = ("folder", "class-folders", "imagenet", "imagenet-a", "imagenet-r", "voc", "cub")
MOST_PIXELS = 120_000_000
MOST_XML_BYTES = 2_000_000  # one image's annotation
MOST_TABLE_BYTES = 64_000_000  # a whole data set's; ImageNet's CSV has 3 MB
MOST_ASPECT_RATIO = 1000
