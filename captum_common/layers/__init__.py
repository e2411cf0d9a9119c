"""This package looks inside a model, for the methods that work on its layers.

A token is one position in a layer's output: a patch of a transformer, or a pixel of a CNN's feature
map. Each module builds on the ones before it:

- `tracing` hooks the modules, and records what each of them does in a forward pass.
- `responses` measures which part of the image each token responds to, and finds the tokens' grid.
- `tokens` turns those measurements into a map between a layer's output and the image.
- `placement` recognises blocks and stages, and chooses the layers that a method works on.
- `explainer` holds the base classes of those methods.
"""
