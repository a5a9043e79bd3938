"""The packed folder: how it is written, published and read."""
