"""Reverse-mode differentiation as a graph rewrite, and its uses."""
