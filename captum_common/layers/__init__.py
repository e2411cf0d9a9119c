"""This package looks inside a model, for the methods that work on its layers.

A token is one position in a layer's output: a patch of a transformer, or a pixel of a CNN's feature
map. Each module builds on the ones before it:

- `hooks` lets a method watch and alter the modules.
- `wiring` follows the tensors, and so tells which modules feed which.
- `tracing` records what each module does in a forward pass.
- `responses` measures which part of the image each token responds to, and finds the tokens' grid.
- `frames` measures which part of the image those grids cover, if the model crops or pads it.
- `tokens` turns those measurements into a map between a layer's output and the image.
- `anatomy` takes the measurements, and refuses layers from which no true map can be drawn.
- `placement` recognises blocks and stages, and chooses the layers that a method works on.
- `explainer` holds the base classes of those methods.
"""
