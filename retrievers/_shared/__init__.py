"""The only private modules that defrag imports."""
