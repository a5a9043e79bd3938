"""What a trainer is served: samples, the layout of their rows, masking, and their order."""
