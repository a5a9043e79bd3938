"""This package generates the manual's command-line and Python references from the code."""
