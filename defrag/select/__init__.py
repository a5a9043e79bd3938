"""The select step decides which documents are packed, into which split, and how often."""
