"""--dedupe near and --decontaminate beside datatrove's MinHash and n-gram filter, on planted cases.

defrag's time is that of a whole `pack`; datatrove's is that of its filters alone. It needs
`pip install spacy regex 'xxhash<4'`.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from eval.common import make_corpus_parser, read_texts

PLANTED, ITEMS = 300, 5000
RECASINGS = (str.upper, str.lower, str.title)


def planted(texts: list[str]) -> tuple[list[dict[str, str]], list[str]]:
    """Records whose ids say what they are, and the items. Those come from texts that are held back."""
    rng, long_ones = random.Random(0), [text for text in texts if len(text.split()) > 500]
    held = set(long_ones[: len(long_ones) // 10])
    items = []
    for words in (text.split() for text in rng.choices(sorted(held), k=ITEMS)):
        start = rng.randrange(100, len(words) - 40)
        items.append(" ".join(words[start : start + rng.randint(15, 40)]))
    chosen = rng.sample(
        [text for text in dict.fromkeys(long_ones) if text not in held], 3 * PLANTED
    )
    hosts = dict(zip(chosen[:PLANTED], items, strict=False))
    records, later = [], []
    for text in (text for text in texts if text not in held):
        if (item := hosts.pop(text, None)) is not None:
            cut = text.index(" ", len(text) // 2)
            item = textwrap.fill(
                rng.choice(RECASINGS)(item), rng.randint(20, 60), break_long_words=False
            )
            text = f"{text[:cut]}\n{item}{text[cut:]}"
        records.append(
            {"id": f"{'other' if item is None else 'item'} {len(records)}", "text": text}
        )
    # A changed word spoils five 5-grams, which gives a Jaccard similarity of about 0.92, or 0.5.
    for kind, step, own in (
        ("copy", 120, chosen[PLANTED:-PLANTED]),
        ("relative", 14, chosen[-PLANTED:]),
    ):
        for words in (text.split(" ") for text in own):
            changed = (word if (i + 1) % step else "changed" for i, word in enumerate(words))
            later.append({"id": f"{kind} {len(later)}", "text": " ".join(changed)})
    return records + later, items


def with_defrag(folder: Path, *flags: object) -> set[str]:
    given = [folder / "in", "-o", folder / "packed", "--overwrite", "--tokenizer", args.tokenizer]
    command = [
        sys.executable,
        "-m",
        "defrag",
        "pack",
        *given,
        "--chunk-size",
        args.chunk_size,
        *flags,
    ]
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    table = folder / "packed/left-out.parquet"
    return set(pq.read_table(table)["id"].to_pylist()) if table.exists() else set()


def with_datatrove(folder: Path, items: list[str]) -> set[str]:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline import decont, dedup
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter

    def at(name: str) -> str:
        return str(folder / name)

    def run(*steps: object, tasks: int = cores) -> None:
        LocalPipelineExecutor(
            list(steps), tasks, min(tasks, cores), tempfile.mkdtemp(dir=folder)
        ).run()

    # Its indexer would need lighteval. The filter has all that the indexer's hashing uses.
    ngrams = decont.NGramsDecontFilter(
        at("index"), decont.NGramsDecontConfig(find_query_ngrams=True)
    )
    hashes = {
        h for item in items for h in decont.NGramsDecontIndexer.compute_hashes(ngrams, "", item)
    }
    (folder / "index").mkdir()
    np.array(list(hashes), ngrams.config.hash_config.np_descr).tofile(
        at("index/items.index.hashes")
    )
    run(JsonlReader(at("in")), dedup.MinhashDedupSignature(at("signatures")))
    run(
        dedup.MinhashDedupBuckets(at("signatures"), at("buckets")),
        tasks=dedup.MinhashConfig().num_buckets,
    )
    run(dedup.MinhashDedupCluster(at("buckets"), at("clusters")), tasks=1)
    filters = dedup.MinhashDedupFilter(at("clusters")), decont.NGramsDecontFilter(at("index"))
    run(JsonlReader(at("in")), *filters, JsonlWriter(at("out"), compression=None))
    kept = {json.loads(line)["id"] for path in (folder / "out").iterdir() for line in path.open()}
    return {record["id"] for record in records} - kept


if __name__ == "__main__":
    parser = make_corpus_parser(__doc__, chunk_size=8192)
    parser.add_argument("--documents", type=int, help="only the first so many")
    args, cores = parser.parse_args(), os.cpu_count() or 1
    records, items = planted(read_texts(args.corpus)[: args.documents])
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "in").mkdir()
        for number, part in enumerate(np.array_split(np.array(records), cores)):
            (folder / f"in/{number:03}.jsonl").write_text(
                "".join(json.dumps(r) + "\n" for r in part)
            )
        questions = folder / "items.jsonl"
        questions.write_text("".join(json.dumps({"question": item}) + "\n" for item in items))
        flags = "--dedupe", "near", "--decontaminate", questions
        runs = {
            "defrag, plain": lambda: with_defrag(folder),
            "defrag": lambda: with_defrag(folder, *flags),
            "datatrove": lambda: with_datatrove(folder, items),
        }
        runs["defrag"]()  # compiles the kernels
        print(
            f"{len(records):,} documents, {cores} cores; those that go, of {PLANTED} planted of each kind"
        )
        print("| | seconds | with an item | copies | relatives | others |\n" + "|---" * 6 + "|")
        for name, run in runs.items():
            started = time.perf_counter()
            kinds = [gone.split()[0] for gone in run()]
            counts = (kinds.count(kind) for kind in ("item", "copy", "relative", "other"))
            print(
                f"| {name} | {time.perf_counter() - started:.1f} |",
                *(f"{n} |" for n in counts),
                flush=True,
            )
