"""Step 4: the packed folder, written and read."""
