# TEMPORARY ALIASES
from defrag.select.duplicates import find_duplicate_pairs_in_buffer as copies_in_memory  # noqa

__all__ = ['copies_in_memory']  # noqa
