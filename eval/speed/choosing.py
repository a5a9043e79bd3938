"""Compare --dedupe near and --decontaminate with datatrove's MinHash and n-gram filter.

The script plants three kinds of case in a corpus: documents that hold an evaluation item, near-duplicates,
and related documents that are too different to be duplicates. It counts how many of each kind are dropped.
defrag's time is that of a whole `pack`, and datatrove's is that of its filters alone.

datatrove needs `pip install spacy regex 'xxhash<4'`.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import textwrap
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from eval.common import make_corpus_parser, read_records, read_texts, write_records

CASES_OF_EACH_KIND = 300
EVALUATION_ITEMS = 5000
#: Cases and evaluation items are made only from texts with more words than this.
LONG_TEXT_WORDS = 500
# One word in so many is changed. A changed word alters five 5-grams, so these give Jaccard
# similarities of about 0.92 and 0.5. Shingles of 20 bytes give about the same.
WORDS_PER_CHANGE = {"duplicate": 120, "related": 14}
CORES = os.cpu_count() or 1


def main() -> None:
    parser = make_corpus_parser(__doc__, chunk_size=8192)
    parser.add_argument("--documents", type=int, help="Use only the first so many documents.")
    args = parser.parse_args()
    records, items = plant_cases(read_texts(args.corpus)[: args.documents])

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        # datatrove gives each file to one task, so there is a file for each core.
        (folder / "in").mkdir()
        for number, part in enumerate(np.array_split(np.array(records), CORES)):
            write_records(folder / f"in/{number:03}.jsonl", part)
        items_path = folder / "items.jsonl"
        write_records(items_path, [{"question": item} for item in items])

        flags = ["--dedupe", "near", "--decontaminate", items_path]
        run_defrag(folder, args, *flags)  # This compiles the kernels.
        print(f"{len(records):,} documents, {CORES} cores.")
        print(f"The table counts dropped documents. {CASES_OF_EACH_KIND} of each kind are planted.")
        print("| | seconds | with an item | near-duplicates | related | others |")
        print("|---|---|---|---|---|---|")
        print_row("defrag, plain", lambda: run_defrag(folder, args))
        print_row("defrag", lambda: run_defrag(folder, args, *flags))
        print_row("datatrove", lambda: run_datatrove(folder, records, items))


def print_row(name: str, run: Callable[[], set[str]]) -> None:
    """Time `run`, which returns the ids that it dropped, and print their number by kind."""
    started = time.perf_counter()
    dropped_ids = run()
    seconds = time.perf_counter() - started
    counts = Counter(dropped_id.split()[0] for dropped_id in dropped_ids)
    cells = [str(counts[kind]) for kind in ("contaminated", "duplicate", "related", "other")]
    print(f"| {name} | {seconds:.1f} | {' | '.join(cells)} |", flush=True)


def plant_cases(texts: list[str]) -> tuple[list[dict[str, str]], list[str]]:
    """Return the records, whose ids start with their kind, and the evaluation items.

    The items are passages of texts that are left out of the records.
    """
    rng = random.Random(0)
    long_texts = [text for text in texts if len(text.split()) > LONG_TEXT_WORDS]
    held_out = set(long_texts[: len(long_texts) // 10])
    candidates = [text for text in dict.fromkeys(long_texts) if text not in held_out]
    if len(candidates) < 3 * CASES_OF_EACH_KIND:
        sys.exit(
            f"The cases need {3 * CASES_OF_EACH_KIND} texts of over {LONG_TEXT_WORDS} words, but "
            f"only {len(candidates)} are available. Use a larger corpus."
        )
    item_sources = rng.choices(sorted(held_out), k=EVALUATION_ITEMS)
    items = [draw_passage(text, rng) for text in item_sources]
    chosen = rng.sample(candidates, 3 * CASES_OF_EACH_KIND)
    item_of_text = dict(zip(chosen[:CASES_OF_EACH_KIND], items, strict=False))
    originals_by_kind = {
        "duplicate": chosen[CASES_OF_EACH_KIND:-CASES_OF_EACH_KIND],
        "related": chosen[-CASES_OF_EACH_KIND:],
    }

    records: list[dict[str, str]] = []
    for text in texts:
        if text in item_of_text:
            contaminated = insert_item(text, item_of_text.pop(text), rng)
            records.append({"id": f"contaminated {len(records)}", "text": contaminated})
        elif text not in held_out:
            records.append({"id": f"other {len(records)}", "text": text})
    # The altered texts come last, so that a filter drops them and keeps their originals.
    for kind, originals in originals_by_kind.items():
        for text in originals:
            altered = change_words(text, WORDS_PER_CHANGE[kind])
            records.append({"id": f"{kind} {len(records)}", "text": altered})
    return records, items


def draw_passage(text: str, rng: random.Random) -> str:
    """Return 15 to 40 consecutive words of the text."""
    words = text.split()
    start = rng.randrange(100, len(words) - 40)
    return " ".join(words[start : start + rng.randint(15, 40)])


def insert_item(text: str, item: str, rng: random.Random) -> str:
    """Insert the item in the middle of the text, in another case and with other line breaks."""
    middle = text.index(" ", len(text) // 2)
    change_case = rng.choice([str.upper, str.lower, str.title])
    disguised = textwrap.fill(change_case(item), rng.randint(20, 60), break_long_words=False)
    return f"{text[:middle]}\n{disguised}{text[middle:]}"


def change_words(text: str, words_per_change: int) -> str:
    words = text.split(" ")
    for position in range(words_per_change - 1, len(words), words_per_change):
        words[position] = "changed"
    return " ".join(words)


def run_defrag(folder: Path, args: argparse.Namespace, *flags: object) -> set[str]:
    """Pack the records with these flags, and return the ids of the dropped ones."""
    output = Path(tempfile.mkdtemp(dir=folder), "packed")
    command = [sys.executable, "-m", "defrag", "pack", folder / "in", *flags, "-o", output]
    command += ["--tokenizer", args.tokenizer, "--chunk-size", args.chunk_size]
    process = subprocess.run([str(part) for part in command], capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"defrag pack failed:\n{process.stderr}")
    dropped_list = output / "left-out.parquet"
    if not dropped_list.exists():
        return set()
    return set(pq.read_table(dropped_list)["id"].to_pylist())


def run_datatrove(folder: Path, records: list[dict[str, str]], items: list[str]) -> set[str]:
    """Filter the records with datatrove, and return the ids of the dropped ones."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline import decont, dedup
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter

    def run_steps(*steps: Any, tasks: int = CORES) -> None:
        logs = tempfile.mkdtemp(dir=folder)
        LocalPipelineExecutor(list(steps), tasks, min(tasks, CORES), logs).run()

    inputs = str(folder / "in")
    signatures = str(folder / "signatures")
    buckets = str(folder / "buckets")
    clusters = str(folder / "clusters")
    index = folder / "index"
    output = folder / "out"

    write_ngram_index(items, index)
    run_steps(JsonlReader(inputs), dedup.MinhashDedupSignature(signatures))
    bucket_count = dedup.MinhashConfig().num_buckets
    run_steps(dedup.MinhashDedupBuckets(signatures, buckets), tasks=bucket_count)
    run_steps(dedup.MinhashDedupCluster(buckets, clusters), tasks=1)
    run_steps(
        JsonlReader(inputs),
        dedup.MinhashDedupFilter(clusters),
        decont.NGramsDecontFilter(str(index)),
        JsonlWriter(str(output), compression=None),
    )
    kept_ids = {record["id"] for path in output.iterdir() for record in read_records(str(path))}
    return {record["id"] for record in records} - kept_ids


def write_ngram_index(items: list[str], index: Path) -> None:
    """Write the hashes of the items' n-grams, as datatrove's filter reads them."""
    from datatrove.pipeline import decont

    # Building datatrove's indexer would need lighteval. Its hashing method also works on a filter.
    config = decont.NGramsDecontConfig(find_query_ngrams=True)
    hasher: Any = decont.NGramsDecontFilter(str(index), config)
    hashes = set()
    for item in items:
        hashes.update(decont.NGramsDecontIndexer.compute_hashes(hasher, "", item))
    index.mkdir()
    np.array(list(hashes), config.hash_config.np_descr).tofile(index / "items.index.hashes")


if __name__ == "__main__":
    main()
