"""Methods by name, and running any of them on a loaded model."""
