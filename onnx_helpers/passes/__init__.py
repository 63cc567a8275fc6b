"""The simplifier and the passes that it is made of."""
