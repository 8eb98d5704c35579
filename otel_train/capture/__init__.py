"""Sees inside the training loop. The only part of the library that imports torch."""
