"""Times a program: what each call costs, and when it runs."""
