"""This module writes the beginning of a corpus in all the forms that the benchmark's cases read."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

import defrag
from eval.common import DEFAULT_TOKENIZER, read_records, write_records

CHUNK_SIZE = 8192
CHAT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FILES_PER_REPOSITORY = 50
_MESSAGES_PER_CONVERSATION = 4
_MAX_MESSAGE_CHARACTERS = 1500
_EVALUATION_ITEMS = 1000


class Timed(NamedTuple):
    """Something to time. `measure` does it once, and returns the seconds that it took."""

    name: str
    measure: Callable[[], float]


class Case(NamedTuple):
    """One of defrag's commands or calls, and the peer or floor that it is compared with."""

    ours: Timed
    peer: Timed

    @property
    def name(self) -> str:
        return self.ours.name


@dataclass
class Inputs:
    """About `size` bytes of a corpus. Each form is written into `folder` when it is first used."""

    corpus: str
    size: int
    folder: Path

    def shrink(self, divisor: int) -> "Inputs":
        """Return a smaller input, for a case that would otherwise take minutes."""
        folder = self.folder / f"part-{divisor}"
        folder.mkdir(exist_ok=True)
        return Inputs(self.corpus, max(self.size // divisor, min(self.size, 200_000)), folder)

    @cached_property
    def records(self) -> list[dict[str, Any]]:
        records = []
        size = 0
        for number, record in enumerate(read_records(self.corpus)):
            records.append({"id": str(number), "text": record["text"], "kind": "abc"[number % 3]})
            size += len(record["text"].encode())
            if size >= self.size:
                break
        return records

    @cached_property
    def jsonl(self) -> Path:
        write_records(self.folder / "corpus.jsonl", self.records)
        return self.folder / "corpus.jsonl"

    @cached_property
    def zstd(self) -> Path:
        path = self.folder / "corpus.jsonl.zst"
        path.write_bytes(zstandard.compress(self.jsonl.read_bytes()))
        return path

    @cached_property
    def parquet(self) -> Path:
        path = self.folder / "corpus.parquet"
        pq.write_table(pa.Table.from_pylist(self.records), path, row_group_size=1000)
        return path

    @cached_property
    def tree(self) -> Path:
        """A folder of repositories, with a file for each record."""
        for number, record in enumerate(self.records):
            repository = self.folder / "tree" / f"repository-{number // _FILES_PER_REPOSITORY}"
            repository.mkdir(parents=True, exist_ok=True)
            (repository / f"{number}.txt").write_text(record["text"], "utf-8")
        return self.folder / "tree"

    @cached_property
    def conversations(self) -> Path:
        """The corpus's paragraphs, as the turns of a user and an assistant."""
        lines = [line for record in self.records for line in record["text"].splitlines()]
        turns = [line[:_MAX_MESSAGE_CHARACTERS] for line in lines if line.strip()]
        messages = [
            {"role": "assistant" if number % 2 else "user", "content": turn}
            for number, turn in enumerate(turns)
        ]
        step = _MESSAGES_PER_CONVERSATION
        starts = range(0, len(messages) - step + 1, step)
        path = self.folder / "conversations.jsonl"
        write_records(path, ({"messages": messages[start : start + step]} for start in starts))
        return path

    @cached_property
    def evaluation_set(self) -> Path:
        """Questions that are made of the corpus's words, in reverse so that they match nothing."""
        openings = [record["text"].split()[:40] for record in self.records[:_EVALUATION_ITEMS]]
        questions = [json.dumps({"question": " ".join(reversed(words))}) for words in openings]
        (self.folder / "questions.jsonl").write_text("\n".join(questions))
        return self.folder / "questions.jsonl"

    @cached_property
    def packed(self) -> Path:
        """A packed folder without padding, which every format for plain text accepts."""
        options: dict[str, Any] = {"exact": True, "drop_last": True}
        return self._pack(self.jsonl, "packed", DEFAULT_TOKENIZER, **options)

    @cached_property
    def packed_bytes(self) -> Path:
        return self._pack(self.jsonl, "packed-bytes", "bytes", exact=True, drop_last=True)

    @cached_property
    def packed_by_default(self) -> Path:
        return self._pack(self.jsonl, "packed-by-default", DEFAULT_TOKENIZER)

    @cached_property
    def packed_conversations(self) -> Path:
        return self._pack(self.conversations, "chat", CHAT_TOKENIZER, strategy="best-fit")

    def _pack(self, corpus: Path, name: str, tokenizer: str, **options: Any) -> Path:
        output = self.folder / name
        defrag.pack(corpus, output, tokenizer=tokenizer, chunk_size=CHUNK_SIZE, **options)
        return output
