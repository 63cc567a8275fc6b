"""Validating, saving, running and comparing models."""
