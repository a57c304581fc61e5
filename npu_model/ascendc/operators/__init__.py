"""An operator's folder: its host code is run for the tiling, and its kernel is launched."""
