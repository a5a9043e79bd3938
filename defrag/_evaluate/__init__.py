"""Measure packings, and explain them."""
