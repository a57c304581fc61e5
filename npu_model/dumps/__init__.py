"""Reads users' files. No reader runs code from one."""
