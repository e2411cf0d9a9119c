"""This package scores every method by every metric on every image, in a run that can be resumed.

`run` is the place to start. It makes a plan (`planning`), checks that new results may join the
stored ones (`pooling`), has workers process the batches (`executors`, `worker`), and commits each
batch to an SQLite file (`store`). `results` reads that file.
"""
