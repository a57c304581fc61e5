"""Runs unmodified AscendC source on the model of a chip."""
