"""This module holds the number of the release.

The number is for people. Stored results are matched by `storage.product_digest` instead, which
changes whenever the source does.
"""

__version__ = "0.3.0"
