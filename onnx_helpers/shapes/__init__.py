"""What one operator does to types, shapes and small integer values."""
