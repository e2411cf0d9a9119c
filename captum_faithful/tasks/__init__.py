"""A task lets the explainers work on a model that is not a classifier.

It is a module that wraps the model, and returns one column for each thing that can be explained,
such as a detected object or a word of an answer. An explainer's `target` picks the column.
"""
