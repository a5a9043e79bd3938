"""What a trainer is served: the layout of rows, masking, and their order."""
