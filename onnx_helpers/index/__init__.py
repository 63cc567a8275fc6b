"""The index over a live proto through which every edit goes. It lasts for one block."""
