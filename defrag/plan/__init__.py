"""The route and plan steps decide which fragments share a chunk."""
