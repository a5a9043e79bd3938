"""Step 3, the packing core: turn a buffer of documents into a table of spans."""
