"""Step 2: turn records into tokens, which then wait on disk."""
