"""This package holds what the explainers and the metrics share.

It is private, so its names may change in any release.
"""
