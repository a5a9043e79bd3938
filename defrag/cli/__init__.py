"""This package is the command line: its `commands`, their `flags`, and the `tables` that they print."""
