"""The release's number, for people. What is stored goes by `identity.product_digest` instead."""

__version__ = "0.3.0"
