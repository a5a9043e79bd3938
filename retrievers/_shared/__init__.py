"""The only private modules that defrag imports: kernels, fields' values, and candidates."""
