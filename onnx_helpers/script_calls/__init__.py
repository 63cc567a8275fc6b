"""The calls that existing surgery scripts make, as adapters over the library."""
