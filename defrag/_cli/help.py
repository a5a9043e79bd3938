"""The long lists of flags of `pack` and `compare`, grouped by purpose."""

import click

from .._options import options
from .._options.settings import declared

_NEEDED = "output tokenizer chunk_size"
_EVERYDAY = "text_field strategy strategies retriever retrievers overwrite"
_STRUCTURE = "link_field related_by keep_together order_by within"
_DENSE = "embedding_model embedding_tokens embedding_device embeddings"
# A flag stands under the first title that lists it.
_SECTIONS = {
    "Everyday": [*_NEEDED.split(), *_EVERYDAY.split()],
    "Measuring": ["sample", "topic_field", "model", "model_documents", "attention", "html"],
    "Finding and reading input": list(declared(options.ReadOptions)),
    "From records to tokens": list(declared(options.TokenizeOptions)),
    "Your own links and sets": _STRUCTURE.split(),
    "Dense retrieval": _DENSE.split(),
    "Filling chunks": list(declared(options.PlanOptions)),
    "What the folder holds": [*declared(options.WriteOptions), *declared(options.SplitOptions)],
    "Large runs": [*declared(options.RouteOptions), "workers", "scheduler"],
}


def write_sections(context: click.Context, formatter: click.HelpFormatter) -> None:
    flags = (flag for flag in context.command.get_params(context) if isinstance(flag, click.Option))
    rows = {flag.name or "": row for flag in flags if (row := flag.get_help_record(context))}
    for title, names in {**_SECTIONS, "Other": list(rows)}.items():
        if own := [rows.pop(name) for name in names if name in rows]:
            with formatter.section(title):
                formatter.write_dl(own)
