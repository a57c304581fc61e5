"""The intermediate representation (IR) of a program, the passes over it, and its expansion."""
