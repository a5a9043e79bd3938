"""The stages of `pack`."""
