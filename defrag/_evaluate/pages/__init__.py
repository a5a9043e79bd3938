"""Self-contained pages and plots, with no scripts and nothing to fetch."""

from .comparison import comparison_page, comparison_plot
from .folder import folder_page

__all__ = ["comparison_page", "comparison_plot", "folder_page"]
