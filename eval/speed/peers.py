"""Run one of the pipelines that defrag is timed against, as a whole command.

Usage: python eval/speed/peers.py NAME ARGUMENT..., where NAME is a function of this module. Its last
argument is an empty folder for its output.
"""

import json
import os
import shutil
import sys
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np


def fastest_random(
    corpus: str, definition: str, eos_id: str, chunk_size: str, scratch: str
) -> None:
    """Pack at random, as fast as we know how: gigatoken reads and encodes the input on all cores.

    Megatron-LM's preprocess_data_fast.py tokenizes in the same way. Nothing is checked, everything
    is held in memory, and the last, partial chunk is lost. `definition` is a tokenizer.json.
    """
    import awkward
    import gigatoken

    if Path(corpus).is_dir():
        source = gigatoken.TextFileSource(sorted(Path(corpus).rglob("*.txt")))
    elif corpus.endswith(".parquet"):
        source = gigatoken.ParquetFileSource([corpus])
    else:
        source = gigatoken.JsonlFileSource([corpus])
    tokenizer = gigatoken.Tokenizer.from_json(Path(definition).read_text())
    encoded = tokenizer.encode_files(source)
    dtype = np.uint16 if tokenizer.vocab_size <= 1 << 16 else np.uint32
    ids = np.asarray(awkward.flatten(encoded)).astype(dtype)
    boundaries = np.cumsum(np.asarray(awkward.num(encoded)))[:-1]
    _write_random_chunks(np.split(ids, boundaries), int(eos_id), int(chunk_size), scratch)


def tokenizers_random(corpus: str, definition: str, chunk_size: str, scratch: str) -> None:
    """Pack at random with `tokenizers`, for the kinds of tokenizer that gigatoken does not have."""
    from tokenizers import Tokenizer

    with open(corpus, "rb") as lines:
        texts = [json.loads(line)["text"] for line in lines]
    encodings = Tokenizer.from_file(definition).encode_batch_fast(texts, add_special_tokens=False)
    documents = [np.array(encoding.ids, np.uint16) for encoding in encodings]
    _write_random_chunks(documents, 0, int(chunk_size), scratch)


def chat_templates(corpus: str, tokenizer_name: str, scratch: str) -> None:
    """Render and tokenize conversations with transformers. This finds no targets and packs nothing."""
    from transformers import AutoTokenizer

    with open(corpus, "rb") as lines:
        conversations = [json.loads(line)["messages"] for line in lines]
    AutoTokenizer.from_pretrained(tokenizer_name).apply_chat_template(conversations, tokenize=True)


def sentence_embeddings(corpus: str, model_name: str, scratch: str) -> None:
    """Embed every text with sentence-transformers. This searches and packs nothing."""
    from sentence_transformers import SentenceTransformer

    with open(corpus, "rb") as lines:
        SentenceTransformer(model_name).encode([json.loads(line)["text"] for line in lines])


def copy_folder(folder: str, scratch: str) -> None:
    """Copy and sync a folder's files, which is the least that a command that rewrites it must do."""
    import pyarrow.parquet  # noqa: F401  Any such command must load it, to read the spans.

    for path in Path(folder).iterdir():
        with path.open("rb") as source, Path(scratch, path.name).open("wb") as copy:
            shutil.copyfileobj(source, copy)
            _sync(copy)


def read_folder(folder: str, scratch: str) -> None:
    """Read a folder's spans and tokens, which is the least that a command that checks it must do."""
    import pyarrow.parquet

    for path in Path(folder).glob("spans-*.parquet"):
        pyarrow.parquet.ParquetFile(path).read()
    for path in Path(folder).glob("chunks-*.npy"):
        np.load(path, mmap_mode="r").max()


def _write_random_chunks(documents: list[Any], eos_id: int, chunk_size: int, scratch: str) -> None:
    """Shuffle the documents, end each with the EOS, and write as many whole chunks as they fill."""
    eos = np.full(1, eos_id, documents[0].dtype)
    order: Iterable[int] = np.random.default_rng(0).permutation(len(documents))
    stream = np.concatenate(list(chain.from_iterable((documents[row], eos) for row in order)))
    chunk_count = len(stream) // chunk_size
    with Path(scratch, "chunks.npy").open("wb") as file:
        np.save(file, stream[: chunk_count * chunk_size].reshape(chunk_count, chunk_size))
        _sync(file)


def _sync(file: Any) -> None:
    file.flush()
    os.fsync(file.fileno())


def group_texts(corpus: str, tokenizer_name: str, chunk_size: str, scratch: str) -> None:
    """Run the usual `datasets` pipeline: load, tokenize with two processes, concatenate and cut."""
    from datasets import load_dataset
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    size = int(chunk_size)

    def tokenize(batch: dict[str, Any]) -> Any:
        texts_with_eos = [text + tokenizer.eos_token for text in batch["text"]]
        return tokenizer(texts_with_eos, return_attention_mask=False)

    def concatenate_and_cut(batch: dict[str, Any]) -> dict[str, Any]:
        ids = list(chain.from_iterable(batch["input_ids"]))
        starts = range(0, len(ids) - size + 1, size)
        return {"input_ids": [ids[start : start + size] for start in starts]}

    texts = load_dataset("json", data_files=corpus, split="train", cache_dir=scratch)
    tokens = texts.map(tokenize, batched=True, num_proc=2, remove_columns=texts.column_names)
    tokens.map(concatenate_and_cut, batched=True, num_proc=2)


def trl_packing(parquet: str, chunk_size: str, scratch: str) -> None:
    """Load pre-tokenized Parquet, pack it with TRL without losing tokens, and save it."""
    from datasets import load_dataset
    from trl import pack_dataset

    rows = load_dataset("parquet", data_files=parquet, split="train", cache_dir=scratch)
    packed = pack_dataset(rows, int(chunk_size), strategy="bfd_split")
    packed.save_to_disk(f"{scratch}/packed")


PIPELINES: dict[str, Callable[..., None]] = {
    "fastest_random": fastest_random,
    "tokenizers_random": tokenizers_random,
    "chat_templates": chat_templates,
    "sentence_embeddings": sentence_embeddings,
    "copy_folder": copy_folder,
    "read_folder": read_folder,
    "group_texts": group_texts,
    "trl_packing": trl_packing,
}

if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    PIPELINES[name](*arguments)
