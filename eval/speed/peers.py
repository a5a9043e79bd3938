"""What people run today, each as a whole command: python eval/speed/peers.py NAME ARGUMENT..."""

import sys
from itertools import chain
from typing import Any


def group_texts(corpus: str, tokenizer_name: str, chunk_size: str, scratch: str) -> None:
    """The usual `datasets` pipeline: load, tokenize with two processes, concatenate and cut."""
    from datasets import load_dataset
    from transformers import AutoTokenizer

    tokenizer, size = AutoTokenizer.from_pretrained(tokenizer_name), int(chunk_size)
    texts = load_dataset("json", data_files=corpus, split="train", cache_dir=scratch)

    def tokenize(batch: dict[str, Any]) -> Any:
        ended = [text + tokenizer.eos_token for text in batch["text"]]
        return tokenizer(ended, return_attention_mask=False)

    def cut(batch: dict[str, Any]) -> dict[str, Any]:
        ids = list(chain.from_iterable(batch["input_ids"]))
        return {"input_ids": [ids[i : i + size] for i in range(0, len(ids) - size + 1, size)]}

    tokens = texts.map(tokenize, batched=True, num_proc=2, remove_columns=texts.column_names)
    tokens.map(cut, batched=True, num_proc=2)


def trl_packing(parquet: str, chunk_size: str, scratch: str) -> None:
    """Load pre-tokenized Parquet, pack it with TRL without losing tokens, and save it."""
    from datasets import load_dataset
    from trl import pack_dataset

    rows = load_dataset("parquet", data_files=parquet, split="train", cache_dir=scratch)
    pack_dataset(rows, int(chunk_size), strategy="bfd_split").save_to_disk(f"{scratch}/packed")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
