"""The table of documents, their tokens and their fields."""
