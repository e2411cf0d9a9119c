"""Methods by metrics by images: the run, its workers, and the file that holds its results."""
