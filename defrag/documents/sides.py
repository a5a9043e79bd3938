# TEMPORARY ALIASES
from defrag.select.duplicates import connected_components as families  # noqa

__all__ = ['families']  # noqa
