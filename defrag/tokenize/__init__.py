"""The tokenize step turns blocks of records into blocks of tokens."""
