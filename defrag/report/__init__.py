"""Audits of a packed folder, and its report as text, Markdown or HTML."""
