"""The long lists of flags of `pack` and `compare`, grouped by purpose."""

from collections.abc import Iterator

import click

from .._options.options import (
    PlanOptions,
    ReadOptions,
    RouteOptions,
    SplitOptions,
    TokenizeOptions,
    WriteOptions,
)

_EVERYDAY = (
    "output tokenizer chunk_size text_field strategy strategies retriever retrievers overwrite"
)
_STRUCTURE = "link_field related_by keep_together order_by within"
_DENSE = "embedding_model embedding_tokens embedding_device embeddings"
# A flag stands under the first title that lists it.
_SECTIONS = {
    "Everyday": _EVERYDAY.split(),
    "Measuring": ["sample", "topic_field", "model", "model_documents", "attention", "html"],
    "Finding and reading input": list(ReadOptions.__annotations__),
    "From records to tokens": list(TokenizeOptions.__annotations__),
    "Your own links and sets": _STRUCTURE.split(),
    "Dense retrieval": _DENSE.split(),
    "Filling chunks": list(PlanOptions.__annotations__),
    "What the folder holds": [*WriteOptions.__annotations__, *SplitOptions.__annotations__],
    "Large runs": [*RouteOptions.__annotations__, "workers", "scheduler"],
}


def sections(context: click.Context) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    flags = (flag for flag in context.command.get_params(context) if isinstance(flag, click.Option))
    rows = {flag.name or "": row for flag in flags if (row := flag.get_help_record(context))}
    for title, names in _SECTIONS.items():
        if own := [rows.pop(name) for name in names if name in rows]:
            yield title, own
    yield "Other", list(rows.values())
