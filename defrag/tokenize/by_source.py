"""Tokenize a run that has named sources, each with its own `BlockTokenizer`.

A source's blocks store the fields that its own options name. The later stages know only one field
for each purpose, so every block also gets the run's merged fields (see `read/named_sources.py`).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from defrag.documents.buffer import CONSTRAINT, Field
from defrag.documents.table import Block, BlockSummary
from defrag.options import Stage
from defrag.read.named_sources import (
    MERGED_FIELDS,
    SOURCE_NAME_FIELD,
    blame_source,
    list_sources_under,
)
from defrag.read.records import check_no_absent_fields
from defrag.settings import OPTIONS, NamedSource
from defrag.tokenize.blocks import BlockScope, BlockTokenizer
from defrag.tokenize.input_checks import NameInput, check_where, sum_by_input
from defrag.tokenize.tokenizer import check_options_fit_tokenizer
from retrievers.values import canonicalize


@dataclass(frozen=True)
class MergedColumns:
    """Adds the run's merged fields to the blocks of one source."""

    source_name: str
    #: For each merged field, the source's own field that fills it, if there is one.
    origins: Mapping[Field, Field | None]

    def __call__(self, block: Block) -> Block:
        """Return the block with the merged fields, or the block itself if it has them already."""
        lacking = [field for field in self.origins if field.column not in block.summary["fields"]]
        if not lacking:
            return block
        return block.with_fields(
            {field: field.encode(self._fill(block, field))[0] for field in lacking}
        )

    def _fill(self, block: Block, field: Field) -> Sequence[object]:
        row_count = len(block.table)
        if field.name == SOURCE_NAME_FIELD:
            return [self.source_name] * row_count
        origin = self.origins[field]
        if origin is None:
            return [None] * row_count
        values = block.values(origin, np.arange(row_count))
        if field.name != MERGED_FIELDS["keep_together"]:
            return values
        # Equal values in two sources name two sets.
        return [key and f"{self.source_name}/{key}" for key in map(canonicalize, values)]


@dataclass(frozen=True)
class SourceTokenizers:
    """The `BlockTokenizer` and the merged columns of each source, by the source's name."""

    #: This has the run's settings and fields, and tokenizes nothing itself.
    of_run: BlockTokenizer
    tokenizers: Mapping[str, BlockTokenizer]
    columns: Mapping[str, MergedColumns]

    @classmethod
    def build(cls, of_run: BlockTokenizer) -> "SourceTokenizers":
        """Derive each source's tokenizer from the run's."""
        merged_names = {SOURCE_NAME_FIELD, *MERGED_FIELDS.values()}
        merged = [field for field in of_run.fields if field.name in merged_names]
        shared = [field for field in of_run.fields if field not in merged]
        tokenizers = {}
        columns = {}
        for source in of_run.settings.sources:
            grouping = _list_grouping_fields(source)
            fields = [*shared, *grouping.values()]
            required = [field for option, field in grouping.items() if option in source.options]
            with blame_source(source.name):
                check_options_fit_tokenizer(of_run.tokenizer, source.settings.options)
                tokenizers[source.name] = replace(
                    of_run,
                    settings=source.settings,
                    fields=fields,
                    optional_fields=[field for field in fields if field not in required],
                )
            origins = {MERGED_FIELDS[option]: field for option, field in grouping.items()}
            columns[source.name] = MergedColumns(
                source.name, {field: origins.get(field.name) for field in merged}
            )
        return cls(of_run, tokenizers, columns)

    def describe_blocks(self, name: str) -> list[object]:
        """Return what a source's saved blocks depend on, beside its files and the run's options."""
        options = self.tokenizers[name].settings.options_that_invalidate(Stage.TOKENS)
        return [options, list(self.columns[name].origins.items())]

    def check_blocks(
        self, blocks: Sequence[BlockSummary], names: Sequence[str], name_input: NameInput
    ) -> None:
        """Check each source's blocks. `names` has the name of each block's source.

        An option that was given outside the sources needs an effect on only one of them.
        """
        settings = self.of_run.settings

        def scope_of(sources: Sequence[NamedSource]) -> BlockScope:
            wanted = {source.name for source in sources}
            positions = [position for position, name in enumerate(names) if name in wanted]
            return BlockScope(
                [blocks[position] for position in positions],
                lambda number, origin: name_input(positions[number], origin),
            )

        # A fault of the default condition may lie in any source, so it is blamed on none.
        if self.of_run.where:
            scope = scope_of([one for one in settings.sources if "where" not in one.overridden])
            check_where(self.of_run.where, sum_by_input(*scope), scope.blocks)
        for source in settings.sources:
            scopes = {
                option: scope_of(list_sources_under(settings, source, option))
                for option, declared in OPTIONS.items()
                if source.settings.options.get(option) != declared.default
            }
            scope = scope_of([source])
            with blame_source(source.name):
                tokenizer = self.tokenizers[source.name]
                tokenizer.check_blocks(scope.blocks, "", scope.name_input, scopes)

        for tokenizer in self.tokenizers.values():
            for field in tokenizer.optional_fields:
                if not any(block["fields"].get(field.column) for block in blocks):
                    check_no_absent_fields([field.name])


def _list_grouping_fields(source: NamedSource) -> dict[str, Field]:
    """Return the field of each grouping option that a source has."""
    names = {option: source.settings.options.get(option) for option in MERGED_FIELDS}
    return {option: Field(CONSTRAINT, str(name)) for option, name in names.items() if name}
