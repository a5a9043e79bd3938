"""A draw by content keeps its documents when it is repeated on them under other numbers."""

from collections import Counter
from itertools import count

import pytest
from support import topical

from defrag.documents.table import DocumentTable, Split
from defrag.inheritance import RunSettings
from defrag.pipeline import build_components
from defrag.plan.planner import Packer
from defrag.read.spool import make_block_from_items
from defrag.select.mix import Sampling, draw_mix
from defrag.select.queries import QueryResources
from defrag.settings import Settings
from defrag.support.workers import INLINE_WORKERS
from defrag.tokenize.tokenizer import load_tokenizer

RECORDS = [
    record | {"lang": "ab"[number // 3 % 2], "repo": number // 3}
    for number, record in enumerate(topical(300, words=(2, 90)))
]


@pytest.fixture
def draw(tmp_path):
    """Return a function that gives the records which a mix draws by content."""
    numbers = count()

    def run(records, **options):
        settings = Settings.from_options(256, options)
        tokenizer = load_tokenizer("bytes", settings.options)
        parts = build_components(RunSettings(settings), Packer(settings), tokenizer)
        store, _ = parts.block_tokenizer.tokenize_in_memory(
            [make_block_from_items(records, 1)], None
        )
        table = DocumentTable.in_memory([store.block(0)], store.pieces, tokenizer.eos_id)
        folder = tmp_path / str(next(numbers))
        folder.mkdir()
        sampling = Sampling(0, options.get("keep_together"), Split.TRAINING, by_content=True)
        resources = QueryResources(folder, 1 << 30, threads=1)
        table, _ = draw_mix(table, parts.mix, sampling, folder, resources, INLINE_WORKERS)
        (rows,) = table.read([0])
        return [records[row] for row in rows.selected()]

    return run


@pytest.mark.parametrize("budget", range(20_000, 21_000, 250))
@pytest.mark.parametrize(
    "options", [{}, {"mix": "lang", "share": ["a=0.7", "b=0.3"]}, {"keep_together": "repo"}]
)
def test_a_second_draw_keeps_the_documents_of_the_first(draw, budget, options):
    drawn = draw(RECORDS, budget=budget, **options)
    assert draw(drawn, budget=budget, **options) == drawn

    undrawn = [record for record in RECORDS[150:] if record not in drawn]
    assert draw(undrawn + drawn, budget=budget, **options) == drawn


def test_copies_without_ids_are_drawn_one_by_one(draw):
    records = [{"text": letter * 9} for letter in "abc" for _ in range(100)]
    drawn = draw(records, budget=1500)
    assert sorted(Counter(record["text"] for record in drawn).values()) == [50, 100]
