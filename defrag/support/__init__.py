"""This package holds what every step uses: errors, arrays, files, object stores and workers."""
