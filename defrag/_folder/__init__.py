"""The packed folder on disk: written, published and read."""
