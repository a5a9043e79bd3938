"""The only private modules that defrag imports: numba kernels, and the values of fields."""
