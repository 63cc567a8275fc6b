"""Rules that write an operator which a target lacks with others that it may have."""
