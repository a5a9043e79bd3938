"""The public functions and classes. Each command has a module."""
