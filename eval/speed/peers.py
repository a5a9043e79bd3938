"""Run one of the pipelines that defrag is timed against, as a whole command.

Usage: python eval/speed/peers.py NAME ARGUMENT..., where NAME is a function of this module.
"""

import sys
from collections.abc import Callable
from itertools import chain
from typing import Any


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


PIPELINES: dict[str, Callable[..., None]] = {"group_texts": group_texts, "trl_packing": trl_packing}

if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    PIPELINES[name](*arguments)
