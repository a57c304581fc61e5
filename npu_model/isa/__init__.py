"""The instruction table: a row for each kind of call, in a module for each family."""
