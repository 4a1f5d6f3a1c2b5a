"""Model inversion: reconstructing an image of each class."""
