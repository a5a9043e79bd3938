"""Turn records into blocks of tokens, in memory or on disk."""
