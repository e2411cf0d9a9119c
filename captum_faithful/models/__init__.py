"""This package loads a model together with its preprocessing and its class names.

Start reading at `load_model`, in `loading.py`. It has one of the `from_*` modules build the
network, `checkpoints.py` load any fine-tuned weights, and `feeding.py` choose the preprocessing.
"""
