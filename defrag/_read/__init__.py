"""Step 1: find the inputs, and read them as blocks of records."""
