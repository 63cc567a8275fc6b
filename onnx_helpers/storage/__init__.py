"""Bytes on disk: reading a model without its weights, and writing it back with them."""
