"""What a document carries: its tokens in a buffer, its fields, its ties, and its fate."""
