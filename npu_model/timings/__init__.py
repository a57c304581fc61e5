"""Timings measured on real chips, and the model held against them."""
