"""The stock gradients, one family of operators to a file."""
