"""The pattern language: parsing, matching, explaining and rewriting."""
