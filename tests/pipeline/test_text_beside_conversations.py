"""Plain text and fine-tuning examples in one folder or one blend.

The checks decode batches and compare them with the records, so they share no code with the packer.
"""

import json
import shutil
from collections import Counter
from itertools import pairwise

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import EOS, jsonl, load, topical, write

import defrag
from defrag import DefragError

OPTIONS = {"tokenizer": "bytes", "chunk_size": 256, "workers": 1, "progress": False}
# Some texts are longer than a chunk. The examples are related to them, and to each other.
TEXTS = topical(90, topics=4, words=(6, 22)) + topical(4, words=(60, 120), seed=1)
TEXTS = [{"id": f"t{number}", "text": record["text"]} for number, record in enumerate(TEXTS)]
EXAMPLES = [
    {"id": f"e{n}", "prompt": f"Q{n} {record['text'][:50]}?", "completion": f" A{n}."}
    for n, record in enumerate(TEXTS[:60])
]


def encode(record):
    """Return a record's token ids, and for each whether it is a target."""
    prompt = record.get("prompt", "").encode()
    trained = [*(record.get("text") or record["completion"]).encode(), EOS]
    return [*prompt, *trained], [False] * len(prompt) + [True] * len(trained)


DOCUMENTS = {record["id"]: encode(record) for record in TEXTS + EXAMPLES}
EXAMPLE_TOKENS = {tuple(DOCUMENTS[record["id"]][0]): record["id"] for record in EXAMPLES}


def check_rows(rows):
    """Check the labels and boundaries of unpadded rows, and that they hold every token once."""
    examples = []
    text_tokens = Counter()
    texts_in_company = 0
    for tokens, labels, positions in rows:
        starts = np.flatnonzero(np.array(positions) == 0).tolist()
        for start, stop in pairwise([*starts, len(tokens)]):
            span = tokens[start:stop]
            is_target = [False] + [True] * (len(span) - 1)
            if ord("Q") in span:  # Only prompts have this letter, so the span must be one example.
                examples.append(EXAMPLE_TOKENS[tuple(span)])
                is_target = DOCUMENTS[examples[-1]][1]
            else:
                text_tokens.update(span)
                texts_in_company += span.count(EOS) > 1
            assert labels[start:stop] == np.where(is_target, span, -100).tolist()
    assert sorted(examples) == sorted(record["id"] for record in EXAMPLES)
    assert text_tokens == Counter(token for record in TEXTS for token in encode(record)[0])
    assert texts_in_company > 0


def collate_each(samples):
    """Yield the tokens, labels and positions that the default collator gives each sample."""
    from defrag.training import Collator

    for sample in samples:
        batch = Collator()([sample])
        size = sum(sample["fragment_lens"])
        assert (batch["labels"][0, size:] == -100).all()
        yield [batch[key][0, :size].tolist() for key in ("input_ids", "labels", "position_ids")]


def split_columns(columns):
    return zip(columns["input_ids"], columns["labels"], columns["position_ids"], strict=True)


def check_export(folder, tmp_path):
    defrag.export(folder, tmp_path / "rows", format="parquet", overwrite=True, workers=1)
    check_rows(split_columns(pq.read_table(tmp_path / "rows.parquet").to_pydict()))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Return a folder with both inputs, a packing of each, and a packing of the two together."""
    home = tmp_path_factory.mktemp("both")
    text = write(home / "text.jsonl", jsonl(TEXTS))
    chat = write(home / "chat.jsonl", jsonl(EXAMPLES))
    for name, inputs in {"text": [text], "chat": [chat], "both": [text, chat]}.items():
        defrag.pack(inputs, home / name, threshold=0.05, **OPTIONS)
    return home


def test_the_collator_gives_each_token_the_label_and_position_that_its_record_implies(home):
    pytest.importorskip("torch")
    from defrag.training import Collator, PackedDataset

    chunks, spans = load(home / "both")
    labels = np.full(chunks.shape, -100)
    positions = np.zeros(chunks.shape, int)
    previous_unit = None
    for span in spans:
        piece = slice(span["start"], span["start"] + span["length"])
        tokens, is_target = (values[piece] for values in DOCUMENTS[span["id"]])
        place = span["chunk"], slice(span["offset"], span["offset"] + span["length"])
        assert chunks[place].tolist() == tokens
        labels[place] = np.where(is_target, tokens, -100)
        unit = span["id"] if span["id"].startswith("e") else (span["chunk"], span["group"])
        if unit != previous_unit:
            unit_start = span["offset"]
            labels[span["chunk"], unit_start] = -100
        positions[place] = np.arange(len(tokens)) + span["offset"] - unit_start
        # Padding is an attention span of its own. A later span overwrites this.
        padding = positions[span["chunk"], place[1].stop :]
        padding[:] = np.arange(len(padding))
        previous_unit = unit

    dataset = PackedDataset(home / "both")
    samples = [dataset[index] for index in range(len(dataset))]
    check_rows(collate_each(samples))
    for collator in (Collator(), Collator(attention="group")):
        batch = collator(samples)
        assert batch["input_ids"].tolist() == chunks.tolist()
        assert batch["labels"].tolist() == labels.tolist()
        assert batch["position_ids"].tolist() == positions.tolist()


def test_datasets_blend_and_stream_both_kinds(home):
    pytest.importorskip("torch")
    from defrag.training import OnTheFlyStream, PackedDataset

    blend = PackedDataset([home / "text", home / "chat"], pad_to=8, balance=True)
    check_rows(collate_each(blend[index] for index in range(len(blend))))
    for inputs in ([home / "text.jsonl", home / "chat.jsonl"], home / "both"):
        stream = OnTheFlyStream(
            inputs, tokenizer="bytes", chunk_size=256, batch_size=2, threshold=0.05
        )
        check_rows(collate_each(stream))
    with pytest.raises(DefragError, match="re-cutting would split"):
        PackedDataset(home / "both", chunk_size=128)


def test_pack_batch_takes_both_kinds_and_warns_of_them(caplog):
    records = TEXTS + EXAMPLES
    batch = {key: [row.get(key) for row in records] for key in ("text", "prompt", "completion")}
    rows = defrag.pack_batch(batch, tokenizer="bytes", chunk_size=256, threshold=0.05)
    check_rows(split_columns(rows))
    assert "both fine-tuning examples (60) and plain texts (94)" in caplog.text


def test_blends_and_repacks_keep_each_document_of_its_kind(home, tmp_path):
    blend = defrag.shuffle([home / "text", home / "chat"], tmp_path / "blend", workers=1)
    defrag.verify(blend, workers=1)
    check_export(blend, tmp_path)
    repacks = {
        "shorter": ([home / "both"], {"chunk_size": 160, "buffer_size": 50}),
        "from-blend": ([tmp_path / "blend"], {"chunk_size": 512}),
        "added": ([home / "chat", home / "text.jsonl"], {}),
    }
    for name, (inputs, options) in repacks.items():
        folder = defrag.pack(inputs, tmp_path / name, threshold=0.05, **OPTIONS | options)
        defrag.verify(folder, inputs, workers=1)
        check_export(folder, tmp_path)


def test_verify_finds_examples_that_would_see_each_other(home, tmp_path):
    folder = shutil.copytree(home / "chat", tmp_path / "chat")
    manifest = json.loads((folder / "manifest.json").read_text())
    write(folder / "manifest.json", json.dumps(manifest | {"has_text_beside_examples": True}))
    with pytest.raises(DefragError, match="each have their own group"):
        defrag.verify(folder, workers=1)


def test_a_repack_truncates_only_examples(home, tmp_path):
    options = OPTIONS | {"chunk_size": 58, "strategy": "best-fit"}
    with pytest.raises(DefragError, match=r"more than a chunk of 58 can hold.* pass --too-long"):
        defrag.pack(home / "both", tmp_path / "refused", **options)
    folder = defrag.pack(home / "both", tmp_path / "cut", too_long="truncate", **options)
    lost = sum(max(len(tokens) - 58, 0) for tokens in EXAMPLE_TOKENS)
    assert folder.report()["ledger"]["tokens_left_out"] == {"truncated": lost}


def test_the_report_counts_trained_tokens_also_after_a_removal(home, tmp_path):
    def count_targets(records):
        return sum(sum(encode(record)[1]) for record in records)

    folder = defrag.PackedFolder(home / "both")
    expected = {"text": count_targets(TEXTS), "examples": count_targets(EXAMPLES)}
    assert folder.report()["trained_tokens"] == expected
    assert "has_text_beside_examples" not in json.loads((home / "chat/manifest.json").read_text())

    defrag.remove(folder, tmp_path / "less", ids=["t0", "e0"], workers=1)
    remaining = defrag.PackedFolder(tmp_path / "less")
    defrag.verify(remaining, [home / "text.jsonl", home / "chat.jsonl"], workers=1)
    expected = {"text": count_targets(TEXTS[1:]), "examples": count_targets(EXAMPLES[1:])}
    assert remaining.report()["trained_tokens"] == expected


def test_duplicates_are_found_within_each_kind_in_a_file_that_holds_both(tmp_path):
    long_text = TEXTS[-1]["text"]
    copies = [
        {"id": "near text", "text": long_text + " end"},
        EXAMPLES[0] | {"id": "same example"},
        {"id": "example as text", "text": EXAMPLES[1]["prompt"] + EXAMPLES[1]["completion"]},
    ]
    path = write(tmp_path / "all.jsonl", jsonl(TEXTS + EXAMPLES + copies))
    folder = defrag.pack(path, tmp_path / "out", dedupe="near", validation="20%", **OPTIONS)
    assert any("all.jsonl holds both" in note for note in folder.report()["notes"])
    dropped = pq.read_table(tmp_path / "out/left-out.parquet")["id"].to_pylist()
    assert dropped == ["near text", "same example"]
    for name in ("out", "out-valid"):
        defrag.verify(tmp_path / name, path, workers=1)
        assert {span["id"][0] for span in load(tmp_path / name)[1]} == {"t", "e"}


def test_what_would_cut_an_example_or_train_on_its_prompt_is_refused(home, tmp_path):
    inputs = [home / "text.jsonl", home / "chat.jsonl"]
    for options in ({"exact": True}, *({"strategy": s} for s in ("random", "chain", "path"))):
        with pytest.raises(DefragError, match="never split"):
            defrag.pack(inputs, tmp_path / "cut", overwrite=True, **OPTIONS | options)
    with pytest.raises(DefragError, match="cannot carry labels"):
        defrag.export(home / "both", tmp_path / "flat", format="megatron")
    with pytest.raises(DefragError, match="measure each kind by itself"):
        defrag.compare(inputs, tokenizer="bytes", chunk_size=256)
