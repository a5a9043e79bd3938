"""What a trainer makes of chunks: attention spans, labels, masking and order."""
