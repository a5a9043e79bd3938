"""The document table's queries agree with plain Python, and its hashes reach every derived folder."""

import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FIXTURES, jsonl, topical, write

import defrag
from defrag.select.duplicates import pair_equal_keys
from defrag.select.mix import NO_SHARE, Mix, MixColumns, draw_documents
from defrag.select.queries import QueryResources, as_records
from defrag.settings import Settings
from defrag.support.files import load_array, save_array

RECORDS = topical(120)
HASH_OF = {record["id"]: xxhash.xxh3_128_digest(record["text"].encode()) for record in RECORDS}
LARGE_KEYS = st.sampled_from([0, 1, 2, 2**63 - 1, 2**63, 2**64 - 1]) | st.integers(0, 2**64 - 1)


def save_in_blocks(folder, records):
    paths = [folder / f"{number}.npy" for number in range(3)]
    for path, block in zip(paths, np.array_split(records, 3), strict=True):
        save_array(path, block)
    return paths


@settings(max_examples=15)
@given(st.lists(LARGE_KEYS, max_size=40))
def test_equal_keys_are_paired_with_their_first_document(tmp_path_factory, keys):
    folder = tmp_path_factory.mktemp("odd [name]=*'")
    records = as_records(doc=np.arange(len(keys)), key=np.array(keys, np.uint64))
    pairs = pair_equal_keys(save_in_blocks(folder, records), QueryResources(folder, 1 << 30, 2))
    expected = [[keys.index(key), doc] for doc, key in enumerate(keys) if key and key in keys[:doc]]
    assert pairs.tolist() == expected


@pytest.mark.parametrize("seed", range(4))
def test_the_mix_query_draws_what_a_plain_loop_draws(tmp_path, seed):
    rng = np.random.default_rng(seed)
    keys = rng.choice(rng.integers(0, 2**64, 200, np.uint64), 300)  # Equal keys form sets.
    lengths = rng.integers(1, 100, 300)
    labels = rng.choice([0, 2, NO_SHARE], 300).astype(np.int32)
    budgeted = np.where(rng.random(300) < 0.9, lengths, 0)
    shares = ["a=0.4", "a@120=0.35", "b=0.25"]
    options = {"mix": "x", "share": shares, "budget": 9000, "max_repeats": 9}
    mix = Mix.from_options(Settings.from_options(64, options).options)

    members = defaultdict(list)
    for doc, key in enumerate(keys.tolist()):
        members[key].append(doc)
    units_by_share = defaultdict(list)
    for _, docs in sorted(members.items()):
        is_long_a = labels[docs[0]] == 0 and lengths[docs].sum() >= 120
        units_by_share[1 if is_long_a else labels[docs[0]]].append(docs)
    expected = np.full(300, NO_SHARE)
    for number, share in enumerate(mix.shares):
        available = sum(budgeted[docs].sum() for docs in units_by_share[number])
        passes, remaining = divmod(int(share.fraction * 9000), available)
        for docs in units_by_share[number]:
            tokens = budgeted[docs].sum()
            expected[docs] = passes + (tokens / 2 < remaining)
            remaining -= tokens

    records = as_records(
        doc=np.arange(300),
        key=keys,
        label=labels,
        length=lengths,
        budgeted_tokens=budgeted,
        is_duplicate=np.zeros(300, np.uint8),
    )
    files = save_in_blocks(tmp_path, records)
    uses, drawn = draw_documents(mix, MixColumns(files), QueryResources(tmp_path, 1 << 30, 2))
    result = np.concatenate([load_array(path) for path in uses.paths])
    assert result["doc"].tolist() == list(range(300))
    assert result["uses"].tolist() == expected.tolist() and {0, 1, 2} <= set(expected)
    assert sum(share["tokens"] for share in drawn) == budgeted @ expected.clip(min=0)


def test_a_query_refuses_columns_that_were_damaged_on_disk(tmp_path):
    paths = save_in_blocks(tmp_path, as_records(doc=np.arange(90), key=np.ones(90, np.uint64)))
    np.memmap(paths[1], np.uint8, "r+")[200] ^= 1
    with pytest.raises(defrag.DefragError, match="damaged during the run"):
        pair_equal_keys(paths, QueryResources(tmp_path, 1 << 30, 1))


def stored_hashes(folder):
    """Return the content hash that a folder stores for each id."""
    hashes = {}
    for path in sorted(Path(folder).glob("spans-*.parquet")):
        spans = pq.read_table(path)
        side_file = pq.read_table(path.with_name(path.name.replace("spans", "hashes")))
        assert side_file["doc"] == spans["doc"]
        for name, value in zip(spans["id"].to_pylist(), side_file["hash"].to_pylist(), strict=True):
            assert hashes.setdefault(name, value) == value
    return hashes


def test_every_record_keeps_its_hash_in_the_split_or_list_that_it_ends_in(pack):
    folder = pack(RECORDS, validation="20%", min_tokens=200, buffer_size=25).path
    left_out = pq.read_table(folder / "left-out.parquet").to_pylist()
    parts = [stored_hashes(folder), stored_hashes(f"{folder}-valid")]
    parts.append({row["id"]: row["hash"] for row in left_out})
    assert all(parts) and Counter(name for part in parts for name in part) == Counter(list(HASH_OF))
    assert parts[0] | parts[1] | parts[2] == HASH_OF


def test_hashes_of_untemplated_text_survive_a_repack_a_shuffle_and_a_removal(pack, tmp_path):
    first = pack(RECORDS, text_template="Topic {topic}: {text}")
    repacked = pack(first.path, 128)
    defrag.shuffle(repacked.path, tmp_path / "shuffled", seed=3)
    defrag.remove(tmp_path / "shuffled", tmp_path / "removed", ids=["d7"])
    assert stored_hashes(first.path) == stored_hashes(repacked.path) == HASH_OF
    assert stored_hashes(tmp_path / "removed") == {k: v for k, v in HASH_OF.items() if k != "d7"}


def test_a_repack_of_an_older_folder_hashes_its_decoded_tokens(pack):
    old = FIXTURES / "format-1-lineage"
    from_text = stored_hashes(pack(old / "notes.jsonl").path)
    repacked = stored_hashes(pack(old / "repacked", validation="none").path)
    assert repacked and repacked.items() <= from_text.items()


PLAIN_PACK = """
import contextlib, os, sys, threading
import defrag
from defrag.cli.commands import main
root = os.path.dirname(os.path.dirname(defrag.__file__))
ours = (os.path.join(root, "defrag"), os.path.join(root, "retrievers"))
files = set()
def note_file(frame, event, argument):
    if event == "call" and frame.f_code.co_filename.startswith(ours):
        files.add(os.path.relpath(frame.f_code.co_filename, root))
defrag.pack("corpus.jsonl", "warm", tokenizer="bytes", chunk_size=512)
sys.argv = "defrag pack corpus.jsonl -o out --tokenizer bytes --chunk-size 512".split()
sys.setprofile(note_file)
threading.setprofile(note_file)
with contextlib.redirect_stdout(sys.stderr), contextlib.suppress(SystemExit):
    main()
sys.setprofile(None)
print("duckdb" in sys.modules, *files)
"""


def test_a_plain_pack_runs_no_feature_that_is_switched_off(tmp_path):
    write(tmp_path / "corpus.jsonl", jsonl(RECORDS))
    printed = subprocess.check_output([sys.executable, "-c", PLAIN_PACK], cwd=tmp_path, text=True)
    imports_duckdb, *files = printed.split()
    switched_off = ("select/", "inheritance", "lineage", "stores", "upload", "exports/", "chat")
    assert imports_duckdb == "False" and "defrag/pipeline.py" in files
    assert [file for file in files if any(name in file for name in switched_off)] == []
    assert len(files) <= 45
