"""An inspection finds the shortcuts that a classifier relies on, such as a watermark.

Evidence that recurs in the maps of a class raises a suspect. Removing the suspect from images, and
pasting it into others, then confirms or clears it.
"""
