"""Corpora for the tests, and an audit of packed folders that uses none of defrag's code."""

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


def topical(count, topics=12, words=(20, 90), seed=0):
    """Records whose words come half from their topic's own vocabulary, half from a common one."""
    rng = np.random.default_rng(seed)

    def vocabulary(size):
        return [
            "".join(rng.choice(list("abcdefghiklmnoprstuvy"), rng.integers(3, 8)))
            for _ in range(size)
        ]

    common, own = vocabulary(60), [vocabulary(40) for _ in range(topics)]
    return [
        {
            "id": f"d{i}",
            "topic": (topic := int(rng.integers(topics))),
            "text": " ".join(rng.choice(common + own[topic], rng.integers(*words))),
        }
        for i in range(count)
    ]


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def byte_ids(texts):
    return [[*text.encode(), EOS] if text else [] for text in texts]


def load(folder):
    """A folder's chunks and its spans, as numpy and Arrow alone read them."""
    chunks = np.concatenate([np.load(path) for path in sorted(Path(folder).glob("chunks-*.npy"))])
    tables = [pq.read_table(path) for path in sorted(Path(folder).glob("spans-*.parquet"))]
    return chunks, pa.concat_tables(tables).to_pylist()


def unpack(folder):
    """Each document's tokens, put together again. Checks that spans tile documents and chunks."""
    chunks, spans = load(folder)
    pad_id = json.loads((Path(folder) / "manifest.json").read_text())["pad_id"]
    covered, documents = np.zeros(chunks.shape, int), {}
    for span in sorted(spans, key=lambda s: (s["doc"], s["start"])):
        place = span["chunk"], slice(span["offset"], span["offset"] + span["length"])
        covered[place] += 1
        assert span["length"] == len(chunks[place]) > 0
        assert span["start"] == len(documents.setdefault(span["doc"], []))
        documents[span["doc"]] += chunks[place].tolist()
    assert covered.max() == 1 and covered[:, 0].all()
    assert (chunks[covered == 0] == pad_id).all()
    return documents


def assert_holds(folder, documents):
    assert unpack(folder) == {doc: list(ids) for doc, ids in enumerate(documents) if len(ids)}


def members(folder, *keys):
    """The documents of each chunk, or of each ("chunk", "group")."""
    found = {}
    for span in load(folder)[1]:
        found.setdefault(tuple(span[key] for key in keys or ["chunk"]), []).append(span["doc"])
    return list(found.values())


def topic_purity(folder, records):
    """The share of neighbouring fragments that have one topic."""
    pairs = [pair for docs in members(folder) for pair in itertools.pairwise(docs)]
    return np.mean([records[a]["topic"] == records[b]["topic"] for a, b in pairs])


def data_files(folder):
    names = ("chunks-*", "spans-*", "targets-*")
    return {path.name: path.read_bytes() for name in names for path in Path(folder).glob(name)}


def command(*arguments):
    return [sys.executable, "-m", "defrag", *map(str, arguments)]


def cli(*arguments, ok=True, **options):
    done = subprocess.run(command(*arguments), capture_output=True, text=True, **options)
    assert (done.returncode == 0) == ok, done.stderr
    assert "Traceback" not in done.stderr
    return done


def tiny_model(kind="llama", vocab_size=260, **options):
    """A real transformers model with random weights, large enough that context matters."""
    import torch
    import transformers

    shapes = {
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
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=vocab_size, initializer_range=0.2, **shapes[kind]
    )
    return transformers.AutoModelForCausalLM.from_config(config, **options).eval()


def packer(chunk_size, **options):
    from defrag.options import Settings
    from defrag.plan.planner import Packer

    return Packer(Settings.of(chunk_size, options))


def planned(buffer, chunk_size, rng, **options):
    """One buffer's chunks in the order they were planned, with a partial one last."""
    from defrag.plan.spans import joined

    return joined(list(packer(chunk_size, **options).plan_buffer(buffer, buffer.docs, rng)[:2]))
