"""Names that the command line offers, kept apart so that `--help` imports nothing heavy."""

LAYOUTS = ("folder", "class-folders", "imagenet", "imagenet-a", "imagenet-r", "voc", "cub")

LOCALISATION = ("pointing_game", "energy_pointing_game", "ehr")
DEFAULT_METRICS = (
    *("dis", "area", "average_drop", "average_increase", "pnn", "deletion", "insertion"),
)
METRICS = (*DEFAULT_METRICS, *LOCALISATION, "road", "sensitivity_n")
