"""This package finds attribution methods by name, and runs any of them on a loaded model."""
