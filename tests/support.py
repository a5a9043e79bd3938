"""Helpers that the tests share: small corpora, an audit of packed folders, and a command runner.

The audit reads a folder with numpy and Arrow alone, so that a bug in defrag cannot hide itself.
"""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FIXTURES = Path(__file__).with_name("fixtures")
GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EOS = 256  # of the bytes tokenizer
STRATEGIES = ("related", "best-fit", "random", "pad", "chain", "path")

TEXTS = [
    "Glaciers carve valleys as the ice creeps downhill.",
    'A parser reads "tokens", then builds a tree;\nthe tree is checked.',
    "Smørrebrød, jalapeño, Übermut.",
    "富士山は日本で一番高い山です。",
    "Melting glaciers leave lakes in the valleys that their ice carved.",
    "Tab\there, separator\u2028there, and a whale 🐋.",
]

_TINY_MODEL_SHAPES = {
    "llama": {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    },
    "gpt2": {
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 2,
        "attn_pdrop": 0,
        "embd_pdrop": 0,
        "resid_pdrop": 0,
    },
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 2},
}


def topical(count, topics=12, words=(20, 90), seed=0):
    """Return records whose words come from their topic's own vocabulary and from a common one.

    `words` is the range of the texts' lengths.
    """
    rng = np.random.default_rng(seed)

    def make_vocabulary(size):
        letters = list("abcdefghiklmnoprstuvy")
        return ["".join(rng.choice(letters, rng.integers(3, 8))) for _ in range(size)]

    common_words = make_vocabulary(60)
    topic_words = [make_vocabulary(40) for _ in range(topics)]
    records = []
    for number in range(count):
        topic = int(rng.integers(topics))
        text = " ".join(rng.choice(common_words + topic_words[topic], rng.integers(*words)))
        records.append({"id": f"d{number}", "topic": topic, "text": text})
    return records


def jsonl(records):
    """Return the records as the text of a JSON Lines file."""
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def write(path, content):
    """Write text or bytes to the path, making its folders, and return the path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def byte_ids(texts):
    """Return each text's ids under the bytes tokenizer. An empty text has none, not even an EOS."""
    return [[*text.encode(), EOS] if text else [] for text in texts]


def load(folder):
    """Return a packed folder's chunks as one array, and its spans as a list of dicts."""
    chunks = np.concatenate([np.load(path) for path in sorted(Path(folder).glob("chunks-*.npy"))])
    tables = [pq.read_table(path) for path in sorted(Path(folder).glob("spans-*.parquet"))]
    return chunks, pa.concat_tables(tables).to_pylist()


def unpack(folder):
    """Return each document's tokens by its number, and check that spans tile documents and chunks."""
    chunks, spans = load(folder)
    pad_id = json.loads((Path(folder) / "manifest.json").read_text())["pad_id"]
    covered = np.zeros(chunks.shape, int)
    documents = {}
    for span in sorted(spans, key=lambda span: (span["doc"], span["start"])):
        place = span["chunk"], slice(span["offset"], span["offset"] + span["length"])
        covered[place] += 1
        tokens = documents.setdefault(span["doc"], [])
        assert span["length"] == len(chunks[place]) > 0
        assert span["start"] == len(tokens)
        tokens.extend(chunks[place].tolist())
    assert covered.max() == 1 and covered[:, 0].all()
    assert (chunks[covered == 0] == pad_id).all()
    return documents


def assert_holds(folder, documents):
    """Check that the folder holds exactly these documents' tokens, under their numbers."""
    assert unpack(folder) == {doc: list(ids) for doc, ids in enumerate(documents) if len(ids)}


def members(folder, *keys):
    """Return the documents of each chunk, or with the keys "chunk" and "group" of each group."""
    keys = keys or ("chunk",)
    _, spans = load(folder)
    docs_by_key = {}
    for span in spans:
        docs_by_key.setdefault(tuple(span[key] for key in keys), []).append(span["doc"])
    return list(docs_by_key.values())


def topic_purity(folder, records):
    """Return the share of the pairs of adjacent fragments that have the same topic."""
    pairs = [pair for docs in members(folder) for pair in itertools.pairwise(docs)]
    return np.mean([records[a]["topic"] == records[b]["topic"] for a, b in pairs])


def data_files(folder):
    """Return the bytes of the folder's chunk, span and target files, by file name."""
    patterns = ("chunks-*", "spans-*", "targets-*")
    paths = [path for pattern in patterns for path in Path(folder).glob(pattern)]
    return {path.name: path.read_bytes() for path in paths}


def command(*arguments):
    """Return the command line that runs defrag with these arguments."""
    return [sys.executable, "-m", "defrag", *map(str, arguments)]


def cli(*arguments, ok=True, **options):
    """Run defrag, and check that it succeeds (or fails, unless `ok`) without a traceback."""
    process = subprocess.run(command(*arguments), capture_output=True, text=True, **options)
    assert (process.returncode == 0) == ok, process.stderr
    assert "Traceback" not in process.stderr
    return process


def tiny_model(kind="llama", vocab_size=260, **options):
    """Return a real transformers model whose random weights are large enough that context matters."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=vocab_size, initializer_range=0.2, **_TINY_MODEL_SHAPES[kind]
    )
    return transformers.AutoModelForCausalLM.from_config(config, **options).eval()


def packer(chunk_size, **options):
    """Return a `Packer` with these options."""
    from defrag.plan.planner import Packer
    from defrag.settings import Settings

    return Packer(Settings.from_options(chunk_size, options))


def planned(buffer, chunk_size, rng, **options):
    """Return one buffer's plan, unshuffled and with any partial chunk last."""
    from defrag.plan.spans import join_plans

    result = packer(chunk_size, **options).plan_buffer(buffer, buffer.docs, rng)
    return join_plans([result.plan, result.partial_chunks])
