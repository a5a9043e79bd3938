"""No sequence of commands trains on an excluded text, or loses a record without a true reason.

test_sequences.py predicts exactly what plain commands leave behind. The commands here also filter,
deduplicate, decontaminate, draw mixes and blend, so the model does not predict their results. It
remembers which texts each folder must keep out, and it checks every reason that a folder gives.
"""

import json
import os
import re
import shutil
import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow.parquet as pq
import xxhash
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from support import jsonl, load, topical, write

import defrag
from defrag.read.sources import SMALL_FILE_BYTES

QUESTION = "Which river runs past the old paper mill before it reaches the sea?"
PLAIN_TEXTS = [record["text"] for record in topical(60, words=(4, 12))]
TEXTS = [f"{text[:20]} {QUESTION}" if n % 10 == 3 else text for n, text in enumerate(PLAIN_TEXTS)]
SCORES = {text: number % 4 for number, text in enumerate(TEXTS)}
TEXT_BY_HASH = {xxhash.xxh3_128_digest(text.encode()): text for text in TEXTS}
MIN_TOKENS = 40


def make_records(prefix, numbers):
    """Return records of these texts. Their ids start with the prefix, or are None without one."""
    return [
        {"id": prefix and f"{prefix}{row}", "text": TEXTS[number], "score": SCORES[TEXTS[number]]}
        for row, number in enumerate(numbers)
    ]


FILES = {
    "first": make_records("a", [*range(25), 0, 1]),
    "grown": make_records("a", [*range(25), 0, 1, *range(25, 35)]),
    "mirror": make_records("b", range(15, 45)),
    "nameless": make_records(None, [*range(30, 55), 30, 31, 5, 6]),
    "large": make_records("c", [*range(45, 60), *range(10)]),
}
SPELLINGS = ["data/{}", "./data/../data/{}", "{root}/data/{}", "link/{}", "copies/other-{}"]


@dataclass(frozen=True)
class Excluded:
    """The texts that a folder must keep out of training, and whether it was screened."""

    held_out: frozenset = frozenset()
    removed: frozenset = frozenset()
    contaminated: frozenset = frozenset()
    is_screened: bool = False

    @property
    def texts(self):
        return self.held_out | self.removed | self.contaminated

    def joined(self, *others):
        """Return this with the texts that the others exclude."""
        for other in others:
            self = replace(
                self,
                held_out=self.held_out | other.held_out,
                removed=self.removed | other.removed,
                contaminated=self.contaminated | other.contaminated,
            )
        return self


def read_uses(folder):
    """Count how often a folder has each (source, doc, id, text). No document here is ever cut."""
    if not Path(folder, "manifest.json").exists():
        return Counter()
    chunks, spans = load(folder)
    uses = Counter()
    for span in spans:
        tokens = chunks[span["chunk"], span["offset"] : span["offset"] + span["length"] - 1]
        uses[span.get("source"), span["doc"], span["id"], bytes(tokens.tolist()).decode()] += 1
    return uses


def read_texts(folder):
    return frozenset(text for *_, text in read_uses(folder))


def read_records(name):
    """Count the (id, text) pairs of a folder and its validation folder, without their repeats."""
    documents = [*read_uses(name), *read_uses(f"{name}-valid")]
    return Counter((document_id, text) for _, _, document_id, text in documents)


def count_uses_by_text(name):
    return Counter(text for *_, text in read_uses(name).elements())


def read_manifest(name):
    path = Path(name, "manifest.json")
    return json.loads(path.read_text()) if path.exists() else None


def read_left_out(name):
    path = Path(name, "left-out.parquet")
    return pq.read_table(path).to_pylist() if path.exists() else []


RULES = {
    "where": st.just("score >= 1"),
    "min_tokens": st.just(MIN_TOKENS),
    "dedupe": st.sampled_from(["exact", "near"]),
    "decontaminate": st.just("eval.jsonl"),
    "validation": st.sampled_from([0.2, 0.4]),
    "budget": st.sampled_from([600, 3000]),
    "keep_field": st.just(["score"]),
}
rules = st.lists(st.sampled_from(sorted(RULES)), max_size=3, unique=True).flatmap(
    lambda names: st.fixed_dictionaries({name: RULES[name] for name in names})
)
names = st.sampled_from("PQRS")
file_names = st.sampled_from(sorted(FILES))
spellings = st.sampled_from(SPELLINGS)
QUIET = {"overwrite": True, "progress": False, "workers": 1}


class CommandsWithRules(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.models = {}
        self.previous_folder = os.getcwd()
        self.root = tempfile.mkdtemp()
        os.chdir(self.root)
        write(Path("eval.jsonl"), jsonl([{"question": QUESTION}]))
        for name, records in FILES.items():
            if name == "large":  # Small files are read in bundles, and this one is read by itself.
                records = [records[0] | {"padding": " " * SMALL_FILE_BYTES}, *records[1:]]
            write(Path(f"data/{name}.jsonl"), jsonl(records))
            write(Path(f"copies/other-{name}.jsonl"), jsonl(records))
        Path("link").symlink_to("data")

    def teardown(self):
        os.chdir(self.previous_folder)
        shutil.rmtree(self.root)

    def choose_existing(self, names):
        return list(dict.fromkeys(n if n in self.models else min(self.models) for n in names))

    def is_accepted(self, command, output, refusals):
        """Run a command. It may only refuse with a message whose condition in `refusals` holds."""
        before = read_manifest(output), read_manifest(f"{output}-valid")
        try:
            command()
        except defrag.DefragError as error:
            allowed = [message for message, condition in refusals.items() if condition]
            assert any(re.search(message, str(error)) for message in allowed), str(error)
            assert (read_manifest(output), read_manifest(f"{output}-valid")) == before
            return False
        return True

    # pack

    @initialize(file=file_names, holds_out=st.booleans(), screens=st.booleans())
    def start(self, file, holds_out, screens):
        options = {"validation": 0.3} if holds_out else {}
        options |= {"decontaminate": "eval.jsonl"} if screens else {}
        self.run_pack([], [file], SPELLINGS[0], "P", options)
        assert "P" in self.models

    @rule(
        files=st.sets(file_names, min_size=1, max_size=2),
        how=spellings,
        output=names,
        options=rules,
    )
    def pack(self, files, how, output, options):
        self.run_pack([], sorted(files), how, output, options)

    @rule(folders=st.lists(names, min_size=1, max_size=2), output=names, options=rules)
    def repack(self, folders, output, options):
        self.run_pack(self.choose_existing(folders), [], "", output, options)

    @rule(folder=names, file=file_names, how=spellings, output=names, options=rules)
    def add(self, folder, file, how, output, options):
        self.run_pack(self.choose_existing([folder]), [file], how, output, options)

    def run_pack(self, folders, files, spelling, output, options):
        if options.get("budget") == 3000:
            options = options | {"max_repeats": 20}
        paths = [*folders, *(spelling.format(f"{file}.jsonl", root=self.root) for file in files)]
        inherited = Excluded().joined(*(self.models[name] for name in folders))
        replaced = self.models.get(output, Excluded())
        is_screened = [self.models[name].is_screened for name in folders] + [False] * len(files)
        screens_now = "decontaminate" in options

        # A record is offered as often as the folders or the files have it, whichever is more.
        in_files = Counter((r["id"], r["text"]) for file in files for r in FILES[file])
        in_inputs = [*map(read_records, folders), in_files]
        uses_before = count_uses_by_text(folders[0]) if len(paths) == 1 and folders else None

        def command():
            inputs = [Path(path) for path in paths]
            defrag.pack(inputs, output, tokenizer="bytes", chunk_size=256, **options, **QUIET)

        is_split = "validation" in options or inherited.held_out
        refusals = {
            "was decontaminated against": any(is_screened) and not screens_now,
            "lists as held out": replaced.held_out and output not in folders,
            "lists as contaminated": replaced.contaminated and output not in folders,
            "would delete the validation folder": Path(f"{output}-valid").exists(),
            "is missing its validation folder": inherited.held_out and len(paths) > 1,
            "only the fields that were stored with --keep-field": (
                "keep_field" in options and not files
            ),
            "cannot judge": "where" in options and folders,
            "changes its shares": "budget" in options and folders,
            "lower --budget": "budget" in options,
            "holds out (all|none)": is_split,
            "no document is left": options and folders,
        }
        if not self.is_accepted(command, output, refusals):
            return
        assert screens_now or all(is_screened) or not any(is_screened)

        model = inherited.joined(replaced)
        self.check_reasons(output, in_inputs, model, options)
        left_out = read_left_out(output)
        contaminated = [row for row in left_out if row["reason"] == "contaminated"]
        own = Excluded(
            held_out=read_texts(f"{output}-valid"),
            contaminated=frozenset(TEXT_BY_HASH[row["hash"]] for row in contaminated),
        )
        self.models[output] = replace(
            model.joined(own), is_screened=screens_now or any(is_screened)
        )
        if screens_now:
            assert not any(QUESTION in text for text in read_texts(output))
        if uses_before is not None and not options and not replaced.removed:
            assert count_uses_by_text(output) == uses_before

    def check_reasons(self, output, in_inputs, excluded, options):
        """Check that each record of the inputs is packed once, was removed, or has a true reason."""
        packed = read_records(output)
        left_out = read_left_out(output)
        ledger = read_manifest(output)["ledger"]
        assert ledger.get("records_left_out", {}) == Counter(row["reason"] for row in left_out)

        offered = sum(in_inputs, Counter())
        distinct = Counter()
        for records in in_inputs:
            distinct |= records
        assert not packed - distinct
        assert not {text for _, text in packed} & excluded.removed

        accounted = Counter(packed)
        for row in left_out:
            text = TEXT_BY_HASH[row["hash"]]
            if text in excluded.removed:  # Its id is hidden.
                continue
            record = (row["id"], text)
            accounted[record] += 1
            is_true_by_reason = {
                "filtered out": "where" in options and SCORES[text] < 1,
                "no value to filter by": "where" in options and len(in_inputs) > 1,
                "already there": offered[record] > distinct[record],
                "contaminated earlier": text in excluded.contaminated,
                "held out earlier": text in excluded.held_out,
                "too short": "min_tokens" in options and len(text) + 1 < MIN_TOKENS,
                "contaminated": "decontaminate" in options and QUESTION in text,
                "duplicate": "dedupe" in options and row["matched_doc"] is not None,
                "not drawn": "budget" in options,
            }
            assert is_true_by_reason[row["reason"]], row
        not_removed = {r: n for r, n in offered.items() if r[1] not in excluded.removed}
        assert accounted == not_removed

    # remove and shuffle

    @rule(folder=names, output=names, choice=st.randoms(use_true_random=False))
    def remove(self, folder, output, choice):
        (folder,) = self.choose_existing([folder])
        has_validation = Path(f"{folder}-valid").exists()
        documents = sorted([*read_uses(folder), *read_uses(f"{folder}-valid")], key=str)
        source, doc, document_id, text = choice.choice(documents)
        if document_id is None and source is not None:
            return  # In a blend, only an id names a document.
        named = {"ids": document_id} if document_id else {"docs": [doc]}
        before = read_records(folder)
        texts = {
            other for *_, other_id, other in documents if document_id and other_id == document_id
        }
        texts.add(text)

        def command():
            defrag.remove(folder, output, **named, **QUIET)

        replaced = self.models.get(output, Excluded())
        refusals = {
            "is not replaced": replaced.texts
            & (read_texts(folder) | read_texts(f"{folder}-valid")),
            "would be left over": Path(f"{output}-valid").exists() and not has_validation,
            "every document": read_texts(folder) <= texts,
        }
        if self.is_accepted(command, output, refusals):
            own = Excluded(removed=frozenset(texts))
            self.models[output] = self.models[folder].joined(own, replaced)
            after = read_records(output)
            assert not has_validation or not read_texts(f"{output}-valid") & texts
            assert {r: n for r, n in before.items() if r[1] not in texts}.items() <= after.items()

    @rule(folders=st.lists(names, min_size=1, max_size=2), output=names, repeats=st.booleans())
    def blend(self, folders, output, repeats):
        folders = self.choose_existing(folders)
        if len(folders) == 2 and Path(f"{output}-valid").exists():
            return  # The validation folder that stays beside such a blend is not its own.
        weights = {}
        if repeats and len(folders) == 2:
            weights = {"weights": [0.8, 0.2], "exhausted": "repeat"}
        texts = frozenset().union(*map(read_texts, folders))
        inherited = Excluded().joined(*(self.models[name] for name in folders))
        replaced = self.models.get(output, Excluded())
        manifests = [read_manifest(name) for name in folders]

        def command():
            defrag.shuffle(folders, output, **weights, **QUIET)

        refusals = {
            "Cannot use these folders together": texts & inherited.texts,
            "is not replaced": texts & replaced.texts,
            "would be left over": Path(f"{output}-valid").exists(),
            "cannot be blended again": any("sources" in manifest for manifest in manifests),
            "named twice": len({manifest["job"] for manifest in manifests}) < len(folders),
        }
        if self.is_accepted(command, output, refusals):
            is_screened = any(self.models[name].is_screened for name in folders)
            self.models[output] = replace(inherited.joined(replaced), is_screened=is_screened)
            assert read_texts(output) == texts

    # What must always hold

    @rule(folder=names)
    def export(self, folder):
        (folder,) = self.choose_existing([folder])
        defrag.export(folder, "export/rows", format="parquet")
        exported = set()
        for row in pq.read_table("export/rows.parquet")["input_ids"].to_pylist():
            exported.update(bytes(min(token, 255) for token in row).split(b"\xff"))
        assert exported - {b""} == {text.encode() for text in read_texts(folder)}
        shutil.rmtree("export")

    @invariant()
    def no_excluded_text_is_trained_on(self):
        for name, model in self.models.items():
            assert not read_texts(name) & model.texts

    @rule(folder=names)
    def verify(self, folder):
        defrag.verify(self.choose_existing([folder])[0], progress=False)


class TestSequencesWithRules(CommandsWithRules.TestCase):
    settings = settings(
        max_examples=int(os.environ.get("SEQUENCES", 25)),
        stateful_step_count=15,
        phases=[Phase.generate],
    )
