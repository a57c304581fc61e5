"""Runs a program on modelled memories."""
