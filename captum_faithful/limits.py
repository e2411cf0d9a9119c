"""These constants say which inputs can be read.

They have a module of their own so that `--help` can state them without importing PyTorch.
"""

# These are the ways in which a data set may be arranged on disk.
LAYOUTS = ("folder", "class-folders", "imagenet", "imagenet-a", "imagenet-r", "voc", "cub")

# A larger image is refused before it is decoded, since it could exhaust the memory.
MOST_PIXELS = 120_000_000

# An XML file annotates one image, which takes a few kilobytes.
MOST_XML_BYTES = 2_000_000

# A table annotates a whole data set. ImageNet's CSV file has 3 MB.
MOST_TABLE_BYTES = 64_000_000

# Resizing the shorter side of a thinner image would make the longer side enormous.
MOST_ASPECT_RATIO = 1000
