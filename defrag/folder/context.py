# mypy: implicit-reexport
# TEMPORARY ALIASES
from defrag.folder.report import add_context_to_report as with_context  # noqa
from defrag.folder.report import describe_short_contexts as short_context_notes  # noqa
from defrag.folder.report import measure_contexts as contexts_of  # noqa
