"""`Graph`, the public view of a model, and the way into the index from any kind of model."""
