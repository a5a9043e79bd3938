"""Find the inputs, and read them as blocks of records."""
