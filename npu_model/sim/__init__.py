"""The readers of a program: execution, timing, hazards and traces."""
