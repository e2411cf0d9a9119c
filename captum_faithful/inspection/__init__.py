"""An inspection finds the shortcuts that a classifier relies on, such as a watermark.

`run.py` predicts every image and explains some. For each class, `evidence.py` then shows what it is
recognised by, `suspects.py` raises what is certainly not its object, and `trials.py` tests each
suspect by putting it into the images of other classes.
"""
