"""Summaries, differences and pictures."""
