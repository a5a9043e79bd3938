"""Any sequence of commands leaves the folders that a small model predicts, even after kills."""

import itertools
import os
import re
import signal
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import xxhash
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from support import byte_ids, jsonl, load, unpack, write

import defrag

FILES = {
    file: [
        {
            "id": f"{file}{i}",
            "text": f"{file}{i}, {i}{file}{i}",
            "repo": f"r{i % 8}",
            "topic": i % 3,
        }
        for i in range(size)
    ]
    for file, size in (("a", 24), ("b", 16), ("c", 20))
}
RECORDS = {record["id"]: record for records in FILES.values() for record in records}
SHARE = 0.3
REFUSALS = (
    "lists as held out|not replaced|left over|(missing its|would delete the) validation folder"
)


@dataclass(frozen=True)
class Model:
    """What a folder and its validation folder should hold."""

    #: For each document's id, whether it is held out.
    held: dict = field(default_factory=dict)
    files: frozenset = frozenset()
    removed: frozenset = frozenset()
    #: The ids that this folder, or one that it was made from or has replaced, ever held out.
    ever_held: frozenset = frozenset()
    #: The field whose value decides the split.
    by: str | None = None
    has_sets: bool = False
    has_topics: bool = False

    @property
    def has_validation(self):
        return any(self.held.values())

    def adding(self, file):
        def is_held(record):
            return (
                bool(self.by) and xxhash.xxh3_64_intdigest(record[self.by].encode()) < SHARE * 2**64
            )

        new = {} if file in self.files else {r["id"]: is_held(r) for r in FILES[file]}
        grown = replace(self, held=self.held | new, files=self.files | {file})
        return grown.without(self.removed)

    def without(self, ids):
        held = {name: split for name, split in self.held.items() if name not in ids}
        return replace(self, held=held, removed=self.removed | ids)

    def replacing(self, old):
        """Return this folder once it has replaced the `old` one, or None if that must be refused."""
        trained_on = {doc for doc, held in self.held.items() if not held}
        if trained_on & old.ever_held:
            return None
        ever_held = self.ever_held | old.ever_held | (self.held.keys() - trained_on)
        return replace(self, ever_held=ever_held, removed=self.removed | old.removed)

    def packed_over(self, old):
        """`pack` drops what the old folder removed, and never deletes a validation folder unasked."""
        return (
            None if old.has_validation and not self.by else self.without(old.removed).replacing(old)
        )

    def copied_over(self, old):
        """A copy of the training folder alone leaves the old validation folder in its place."""
        returning = self.held.keys() - old.held.keys()
        if old.removed & returning:
            return None
        left = {} if self.has_validation else {doc: True for doc, held in old.held.items() if held}
        return replace(self, held=self.held | left).replacing(old)


def killed_at(step, command):
    """Run it in a process that gets SIGKILL before it moves or deletes its so-manyth file."""
    if pid := os.fork():
        os.waitpid(pid, 0)
        return
    steps = itertools.count()

    def watch(event, _):
        if event in ("os.rename", "os.remove") and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(watch)
        command()
    finally:
        os._exit(0)


names, files = st.sampled_from("PQR"), st.sampled_from(sorted(FILES))
kills = st.none() | st.integers(0, 70)
QUIET = {"overwrite": True, "progress": False}


class Commands(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.scratch, self.models, self.packs = tempfile.TemporaryDirectory(), {}, []
        self.root = Path(self.scratch.name)
        for file, records in FILES.items():
            write(self.root / f"{file}.jsonl", jsonl(records))

    def teardown(self):
        self.scratch.cleanup()

    def run(self, command, output, expected, kill, source=None):
        # These are refused unless the folders show that nothing is lost, doubled or leaked.
        old, is_one_side = self.old(output), source and source.by and not source.has_validation
        may_refuse = is_one_side or (old.has_validation and (source and not source.has_validation))
        may_refuse = may_refuse or (old.has_validation and expected and expected.by != old.by)
        if kill is not None:
            killed_at(kill, command)
        try:
            command()
        except defrag.DefragError as error:
            assert re.search(REFUSALS, str(error))
            assert expected is None or may_refuse
        else:
            assert expected is not None
            assert source or all(expected.held.get(doc, True) for doc in old.held if old.held[doc])
            self.models[output] = expected

    def source(self, name):
        return name if name in self.models else min(self.models)

    def old(self, name):
        return self.models.get(name, Model())

    @initialize(file=files, sets=st.booleans(), topics=st.booleans(), validation=st.booleans())
    def start(self, **how):
        self.pack(output="P", kill=None, **how)

    @rule(
        file=files,
        output=names,
        sets=st.booleans(),
        topics=st.booleans(),
        validation=st.booleans(),
        kill=kills,
    )
    def pack(self, file, output, sets, topics, validation, kill):
        self.packs.append((file, output, sets, topics, validation))
        options = {
            "keep_together": "repo" if sets else None,
            "keep_field": ["topic"] if topics else [],
            "validation": SHARE if validation else None,
        }
        by = ("repo" if sets else "id") if validation else None
        model = Model(by=by, has_sets=sets, has_topics=topics).adding(file)
        inputs, place = self.root / f"{file}.jsonl", self.root / output

        def command():
            defrag.pack(
                inputs, place, tokenizer="bytes", chunk_size=160, workers=1, **options, **QUIET
            )

        self.run(command, output, model.packed_over(self.old(output)), kill)

    @precondition(lambda self: any(model.removed for model in self.models.values()))
    @rule(choice=st.randoms(use_true_random=False))
    def pack_again(self, choice):
        self.pack(*choice.choice(self.packs), None)

    @rule(
        name=names,
        output=names,
        added=st.none() | files,
        size=st.sampled_from([160, 300]),
        kill=kills,
    )
    def repack(self, name, output, added, size, kill):
        model = self.models[name := self.source(name)]
        inputs = [self.root / name]
        if model.has_validation and size == 300:  # naming it changes nothing
            inputs.append(self.root / f"{name}-valid")
        if added not in model.files and any(doc[0] == added for doc in model.ever_held):
            return  # test_sequences_with_rules.py checks what becomes of such records.
        if added:
            inputs.append(self.root / f"{added}.jsonl")
        grown = model.adding(added) if added else model

        def command():
            defrag.pack(inputs, self.root / output, chunk_size=size, workers=1, **QUIET)

        self.run(command, output, grown.packed_over(self.old(output)), kill, model)

    @rule(name=names, output=names, choice=st.randoms(use_true_random=False), kill=kills)
    def remove(self, name, output, choice, kill):
        model = self.models[name := self.source(name)]
        splits = (
            [doc for doc in model.held if model.held[doc] == split] for split in (False, True)
        )
        ids = frozenset(choice.choice(split) for split in splits if len(split) > 1)
        if not ids:
            return

        def command():
            defrag.remove(self.root / name, self.root / output, ids=sorted(ids), **QUIET)

        self.copy(command, output, model.without(ids), kill)

    @rule(name=names, output=names, kill=kills)
    def shuffle(self, name, output, kill):
        model = self.models[name := self.source(name)]
        model = replace(model, held={doc: False for doc, held in model.held.items() if not held})

        def command():
            defrag.shuffle(self.root / name, self.root / output, shard_chunks=2, **QUIET)

        self.copy(command, output, model, kill)

    def copy(self, command, output, model, kill):
        self.run(command, output, model.copied_over(self.old(output)), kill, model)

    @rule(name=names)
    def export(self, name):
        model = self.models[name := self.source(name)]
        defrag.export(self.root / name, self.root / "rows", format="parquet", overwrite=True)
        rows = pq.read_table(self.root / "rows.parquet").to_pydict()
        ids = [doc for row in rows["doc_ids"] for doc in row]
        assert sorted(ids) == sorted(doc for doc, held in model.held.items() if not held)
        held_out = sorted(doc for doc, held in model.held.items() if held)
        validation_file = self.root / "rows-valid.parquet"
        assert validation_file.exists() == model.has_validation
        if model.has_validation:
            validation_rows = pq.read_table(validation_file)["doc_ids"].to_pylist()
            assert sorted(doc for row in validation_rows for doc in row) == held_out
            validation_file.unlink()  # or it would stop the export of a folder without a split
        if model.has_topics:
            assert [topic for row in rows["topic"] for topic in row] == [
                RECORDS[doc]["topic"] for doc in ids
            ]

    @invariant()
    def folders_are_as_modelled(self):
        for name, model in self.models.items():
            assert (self.root / f"{name}-valid").exists() == model.has_validation
            for is_held, path in enumerate(
                [name, f"{name}-valid"] if model.has_validation else [name]
            ):
                self.check(
                    self.root / path,
                    model,
                    {doc for doc in model.held if model.held[doc] == is_held},
                )

    def check(self, path, model, expected):
        defrag.verify(path, progress=False)
        spans, tokens, homes = load(path)[1], unpack(path), {}
        assert sorted(span["id"] for span in spans) == sorted(expected)
        for span in spans:
            record = RECORDS[span["id"]]
            assert [tokens[span["doc"]]] == byte_ids([record["text"]])
            assert span.get("field:topic") == (str(record["topic"]) if model.has_topics else None)
            homes.setdefault(record["repo"], set()).add((span["chunk"], span["group"]))
        assert not model.has_sets or all(len(own) == 1 for own in homes.values())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="kills a forked process")
class TestSequences(Commands.TestCase):
    settings = settings(
        max_examples=int(os.environ.get("SEQUENCES", 20)),
        stateful_step_count=12,
        phases=[Phase.generate],
    )
