"""This package audits a packed folder, and presents its report as text, Markdown or HTML."""
