"""Whole-model jobs: the interface, splitting and merging, types and opsets."""
