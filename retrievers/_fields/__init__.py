"""Retrieval by what the records' own fields say."""
