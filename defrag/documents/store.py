# TEMPORARY ALIASES
from defrag.documents.table import Block as Block  # noqa
from defrag.documents.table import BlockSummary as BlockSummary  # noqa
from defrag.documents.table import TokenStore as Store  # noqa
from defrag.documents.table import build_index as index_of  # noqa

__all__ = ['Block', 'BlockSummary', 'Store', 'index_of']  # noqa
