"""Plumbing that every step uses: errors, arrays, files, object stores and workers."""
