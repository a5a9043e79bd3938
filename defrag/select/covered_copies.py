"""Deduplicate for a mix, so that no document is dropped in favour of a copy that no share covers.

It is usually enough to drop what no share covers before deduplicating. But a keep-together set gets
its share from the documents that deduplication leaves it, so it may fall out of the mix only then.
If such a set holds the kept copy of some document, the set is dropped and deduplication runs again.
"""

from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

from defrag.documents.table import DocumentRows, DocumentTable, Status
from defrag.select.mix import Mix, MixColumns, Sampling, export_mix_columns, open_units
from defrag.select.queries import Database, QueryResources, ValuesByDocument
from defrag.select.shares import NO_SHARE
from defrag.support.workers import Workers


def deduplicate_covered(
    table: DocumentTable,
    deduplicate: Callable[[DocumentTable], DocumentTable],
    mix: Mix,
    sampling: Sampling,
    folder: Path,
    resources: QueryResources,
    workers: Workers,
) -> DocumentTable:
    """Return what `deduplicate` makes of the table without the documents that no share covers."""
    if NO_SHARE not in mix.coverage()["share"]:
        return deduplicate(table)
    resources = resources.within("covering")
    statuses = [Status.SELECTED, Status.DUPLICATE]

    def find_uncovered(judged: DocumentTable, is_deduplicated: bool) -> ValuesByDocument:
        columns = export_mix_columns(judged, mix, sampling, statuses, resources, workers)
        task = (mix, columns, is_deduplicated, resources)
        return workers.run("covering", find_uncovered_documents, [task])[0]

    uncovered = find_uncovered(table, is_deduplicated=False)
    # Each round after the first drops at least one set, so this ends.
    for attempt in count(1):
        table = table.update(f"covering {attempt}", partial(_drop, uncovered), folder, workers)
        deduplicated = deduplicate(table)
        if not sampling.set_field:
            break
        uncovered = find_uncovered(deduplicated, is_deduplicated=True)
        if not uncovered.paths:
            break
    return deduplicated


def find_uncovered_documents(
    mix: Mix, columns: MixColumns, is_deduplicated: bool, resources: QueryResources
) -> ValuesByDocument:
    """Return the documents to drop before the next deduplication, or none if that is not needed."""
    with open_units(mix, columns, resources) as database:
        # An orphan is a duplicate whose kept copy no share covers.
        database.execute(f"""
            CREATE TABLE uncovered AS
            SELECT doc, key FROM documents SEMI JOIN (FROM units WHERE share = {NO_SHARE}) USING (key)
            WHERE is_duplicate = 0;

            CREATE TABLE orphans AS
            SELECT documents.*, uncovered.key AS key_of_copy
            FROM documents JOIN uncovered ON documents.duplicate_of = uncovered.doc;
        """)
        ((orphan_count,),) = database.fetch("SELECT count(*) FROM orphans")
        if is_deduplicated and orphan_count == 0:
            return ValuesByDocument.save([], resources.scratch / "dropped")
        _list_units_to_drop(database)
        database.execute("""
            CREATE TABLE dropped AS SELECT doc FROM documents SEMI JOIN units_to_drop USING (key)
        """)
        parts = database.stream("SELECT doc FROM dropped ORDER BY doc")
        return ValuesByDocument.save(parts, resources.scratch / "dropped")


def _list_units_to_drop(database: Database) -> None:
    """Create the table `units_to_drop`, with the keys of two kinds of unit.

    The first kind would have no share even if it got its orphans back, and whichever of its other
    documents it lost. The second has no share now, and holds the kept copy of an orphan. Such a
    unit is spared for one round if it is about to get an orphan back from an earlier unit.
    """
    database.execute(f"""
        CREATE VIEW candidates AS
        SELECT key, label, length FROM documents WHERE is_duplicate = 0
        UNION ALL SELECT key, label, length FROM orphans;

        CREATE TABLE bounds AS
        SELECT key, min(length) AS shortest, sum(length)::BIGINT AS longest
        FROM candidates GROUP BY key;

        CREATE TABLE coverable AS
        SELECT key FROM candidates JOIN bounds USING (key) JOIN coverage USING (label)
        WHERE share <> {NO_SHARE} AND least_tokens <= longest AND shortest < most_tokens;

        CREATE TABLE units_to_drop AS SELECT key FROM bounds ANTI JOIN coverable USING (key);

        CREATE TABLE holders AS
        SELECT key, min(doc) AS first_doc
        FROM uncovered SEMI JOIN orphans ON uncovered.key = orphans.key_of_copy
        GROUP BY key;

        INSERT INTO units_to_drop
        SELECT key FROM holders
        ANTI JOIN orphans ON orphans.key = holders.key AND orphans.duplicate_of < first_doc;
    """)


def _drop(docs: ValuesByDocument, rows: DocumentRows) -> None:
    listed_rows, _ = docs.look_up(rows, "doc")
    rows.drop(listed_rows, Status.NOT_IN_THE_MIX)
