"""The command line agrees with the Python API, starts quickly, and words its errors briefly."""

import inspect
import itertools
import json
import os
import pty
import re
import subprocess
import sys
import termios
import typing

import numpy as np
import pytest
from support import cli, command, data_files, jsonl, load, members, write

import defrag
from defrag.cli.commands import commands
from defrag.report.text import format_report, format_summary


def pack_arguments(corpus, output):
    return "pack", corpus, "-o", output, "--tokenizer", "bytes", "--chunk-size", 2048


def test_pack_and_report_agree_and_the_api_gives_the_same_bytes(tmp_path, corpus, packed):
    done = cli(*pack_arguments(corpus, tmp_path / "out"))
    assert done.stderr == (
        "defrag: Reading 1 file as jsonl (0.2 MB). The documents come from the field 'text'.\n"
    )
    assert done.stdout == format_summary(packed.report(), str(tmp_path / "out")) + "\n"
    assert "Dropped:  Nothing was dropped or set aside." in done.stdout
    reported = cli("report", tmp_path / "out").stdout
    assert reported == format_report(packed.report()) + "\n"
    assert "the strategy 'related' and the retriever bm25" in " ".join(reported.split())
    assert "in the chunks + 0 dropped." in reported
    assert json.loads(cli("report", tmp_path / "out", "--json").stdout) == packed.report()
    assert data_files(tmp_path / "out") == data_files(packed.path)
    assert sorted(os.listdir(tmp_path / "out")) == [
        "chunks-00000.npy",
        "hashes-00000.parquet",
        "index-00000.bin",
        "manifest.json",
        "spans-00000.parquet",
    ]


def test_pack_ends_with_a_summary_that_names_what_was_dropped(tmp_path):
    def summarize(source, output, *flags):
        return " ".join(cli(*pack_arguments(source, output), *flags).stdout.split())

    texts = ["a text that is long enough", "another one that is kept", "tiny", "wee", ""]
    corpus = write(tmp_path / "a.jsonl", jsonl({"text": text} for text in texts))
    first = summarize(corpus, tmp_path / "first", "--min-tokens", 10)
    assert first.startswith(f"Wrote {tmp_path / 'first'}: 2 documents and 52 tokens, in 1 chunk of")
    assert (
        "Dropped: 2 records (9 tokens) were dropped, because they are shorter than --min-tokens. "
        "1 record was empty."
    ) in first

    # A packed input has an empty record in the place of each document that it dropped.
    second = summarize(tmp_path / "first", tmp_path / "second")
    assert "Dropped: Nothing was dropped or set aside." in second
    details = format_report(defrag.PackedFolder(tmp_path / "second").report())
    assert "3 records were empty, or had already been left out of a packed input." in details


def test_a_blend_ends_with_a_summary_although_its_cuts_are_not_counted(tmp_path, corpus, packed):
    cli(*pack_arguments(corpus, tmp_path / "other"), "--limit", 20, "--strategy", "best-fit")
    blending = ["-o", tmp_path / "blend", "--weights", "3,1", "--exhausted", "repeat"]
    done = cli("shuffle", packed.path, tmp_path / "other", *blending)
    assert "Cuts:     These are not counted for a blend" in done.stdout


def test_pack_says_that_a_limit_leaves_records_unread(tmp_path, corpus):
    done = cli(*pack_arguments(corpus, tmp_path / "out"), "--limit", 20)
    assert "Because of --limit, no more than 20 records are read." in done.stderr


def test_the_report_agrees_with_the_files(pack, corpus):
    folder = pack(corpus, 400)
    (chunks, spans), found = load(folder.path), folder.report()["packed"]
    sizes, tokens = [len(docs) for docs in members(folder.path)], sum(s["length"] for s in spans)
    pairs = itertools.pairwise(spans)
    related = sum(
        b["length"] for a, b in pairs if (a["chunk"], a["group"]) == (b["chunk"], b["group"])
    )
    assert found["fill"] == tokens / chunks.size and found["padding"] == chunks.size - tokens
    assert found["fragments_per_chunk"] == {
        "mean": np.mean(sizes), "p95": np.percentile(sizes, 95, method="inverted_cdf"), "max": max(sizes),
    }  # fmt: skip
    assert found["documents_cut"] == len({s["doc"] for s in spans if s["start"]}) > 0
    assert (
        found["related_context"] == related / tokens > folder.report()["random"]["related_context"]
    )


def test_show_names_documents_and_their_shared_words(packed, records):
    rows = json.loads(cli("show", packed.path, 0, "--json").stdout)
    assert (
        [row["id"] for row in rows]
        == packed[0].ids
        == [f"d{doc}" for doc in packed[0].spans["doc"]]
    )
    first, second = next((a, b) for a, b in itertools.pairwise(rows) if a["group"] == b["group"])
    assert second["text"] == records[second["doc"]]["text"] and second["score"] > 0.1
    assert set(second["shared_terms"]) <= set(first["text"].split()) & set(second["text"].split())
    assert ", ".join(second["shared_terms"]) in cli("show", packed.path, 0).stdout != ""
    assert "has chunks 0 to" in cli("show", packed.path, 9999, ok=False).stderr


def test_users_text_cannot_drive_the_terminal(pack):
    shown = cli("show", pack([{"id": "\x1b[2J", "text": "\x1b]0;title\x07 \x9b"}]).path, 0).stdout
    assert "\\x1b]0;title" in shown and not set(shown) & {"\x1b", "\x07", "\x9b"}


def test_random_access(packed):
    chunks, _ = load(packed.path)
    assert len(packed) == len(chunks) and np.array_equal(packed[-3].tokens, chunks[-3])
    with pytest.raises(IndexError):
        packed[len(packed)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--limit", 0], "--limit must be at least 1"),
        (["--fill", 1.5], "--fill must be at most 1"),
        (["--retriever", "bm26"], "bm26"),
        (["--drop-last"], "--drop-last has no effect on the related strategy without --exact"),
        (["--pad-id", 70000], "does not fit"),
        (["--workers", 0], "--workers must be at least 1"),
    ],
)
@pytest.mark.full
def test_bad_options_get_one_line(tmp_path, corpus, flags, message):
    (line,) = cli(*pack_arguments(corpus, tmp_path / "out"), *flags, ok=False).stderr.splitlines()
    assert message in line and not (tmp_path / "out").exists()


def test_an_unknown_keyword_gets_a_hint(pack):
    with pytest.raises(defrag.DefragError, match="did you mean 'strategy'"):
        pack(["a"], stratgy="pad")


def test_an_output_is_replaced_only_when_asked_and_only_by_a_finished_one(tmp_path, corpus):
    output, options = tmp_path / "out", {"tokenizer": "bytes", "chunk_size": 64}
    defrag.pack(["old"], output, **options)
    old = data_files(output)
    write(output / "notes.txt", "mine")
    with pytest.raises(defrag.DefragError, match="--overwrite"):
        defrag.pack(corpus, output, **options)
    with pytest.raises(defrag.DefragError, match="line 2"):
        defrag.pack(
            write(tmp_path / "bad.jsonl", jsonl([{"text": "a"}]) + "{"),
            output,
            overwrite=True,
            **options,
        )
    assert data_files(output) == old and len(defrag.PackedFolder(output)) == 1
    assert len(defrag.pack(corpus, output, overwrite=True, **options)) > 1
    assert (output / "notes.txt").read_text() == "mine"


# This program runs the command line, and then prints the name of every module that is loaded.
LIST_MODULES_AT_EXIT = """
import atexit, sys
from defrag.cli.commands import main
atexit.register(lambda: print(*sys.modules))
main()
"""


def list_imported_modules(*arguments):
    program = [sys.executable, "-c", LIST_MODULES_AT_EXIT, *map(str, arguments)]
    last_line = subprocess.check_output(program, text=True).splitlines()[-1]
    return set(last_line.split())


@pytest.mark.parametrize("arguments", ["--help", "--version", "pack --help", "trial --help"])
def test_help_imports_nothing_heavy(arguments):
    modules = list_imported_modules(*arguments.split())
    assert "defrag.cli.commands" in modules
    assert not modules & {"numpy", "numba", "pyarrow", "duckdb", "torch"}


def test_a_plain_pack_imports_nothing_of_the_experiments(tmp_path, corpus):
    modules = list_imported_modules(*pack_arguments(corpus, tmp_path / "out"))
    assert "defrag.pipeline" in modules
    assert not modules & {"defrag.experiments", "defrag.training", "duckdb", "torch"}


def list_accepted_arguments(function):
    """Return a function's named parameters, and the keys of the options that it unpacks."""
    names = set(inspect.signature(function).parameters)
    (options_type,) = typing.get_args(function.__annotations__["options"])
    return (names - {"options"}) | options_type.__annotations__.keys()


@pytest.mark.parametrize(
    "name", ["pack", "compare", "trial", "export", "shuffle", "remove", "verify"]
)
def test_a_command_has_a_flag_for_exactly_what_its_function_accepts(name):
    only_on_command_line = {"as_json", "config", "details", "dry_run"}
    only_in_python = {"sources", "executor", "progress"}
    parameters = {parameter.name for parameter in commands.commands[name].params}
    accepted = list_accepted_arguments(getattr(defrag, name))
    assert parameters - only_on_command_line == accepted - only_in_python


def test_a_dry_run_takes_the_flags_of_a_real_run_and_writes_nothing(tmp_path, corpus):
    flags = ["--dry-run", "--json", "--overwrite", "--workers", 1]
    printed = cli(*pack_arguments(corpus, tmp_path / "out"), *flags).stdout
    assert json.loads(printed)["tokens"] > 0
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    "arguments",
    [
        "export packed --format bin -o out --validation 1%",
        "trial corpus.jsonl --chunk-size 64 --dedupe exact",
    ],
)
def test_a_flag_that_only_pack_has_is_a_usage_error_elsewhere(arguments):
    *_, flag, _ = arguments.split()
    process = cli(*arguments.split(), ok=False)
    assert process.returncode == 2
    assert re.search(f"No such option.*{flag}", process.stderr)


@pytest.mark.full
def test_progress_shows_on_a_terminal(tmp_path, corpus):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    subprocess.run(
        command(*pack_arguments(corpus, tmp_path / "out")),
        stdout=subprocess.DEVNULL,
        stderr=theirs,
        check=True,
    )
    shown = os.read(ours, 1 << 16).decode()
    assert "tokenizing" in shown and "B/s" in shown


def test_show_finds_the_largest_groups_or_a_random_few(packed):
    def shown(*flags):
        spans = json.loads(cli("show", packed.path, "--json", *flags).stdout)
        return list(dict.fromkeys(span["chunk"] for span in spans))

    largest = [np.bincount(chunk.spans["group"]).max() for chunk in packed]
    assert [largest[n] for n in shown("--largest", 3)] == sorted(largest)[:-4:-1]
    assert shown() == packed.find("largest", 1)
    assert (
        shown("--random", 4, "--seed", 1) == packed.find("random", 4, 1) != packed.find("random", 4)
    )
    assert "give one of" in cli("show", packed.path, 0, "--random", 1, ok=False).stderr
    mixed = next(n for n, chunk in enumerate(packed) if chunk.spans["group"].max())
    assert "similarity to the previous group: " in cli("show", packed.path, mixed).stdout


@pytest.mark.parametrize("name", ["pack", "compare", "trial"])
def test_help_starts_with_the_everyday_flags_and_lists_each_flag_once(name):
    _, *parts = re.split(r"^(\w[\w ]+):$", cli(name, "--help").stdout, flags=re.MULTILINE)
    listed = [re.findall(r"^  (?:-\w, )?(--[\w-]+)", text, re.MULTILINE) for text in parts[1::2]]
    assert parts[0] == "Everyday options" and {"--tokenizer", "--chunk-size"} <= set(listed[0])
    assert len(listed[0]) <= 8 and len(listed[-1]) <= 4
    flags = [flag.opts[-1] for flag in commands.commands[name].params if flag.opts[-1][0] == "-"]
    assert sorted(itertools.chain(*listed)) == sorted([*flags, "--help"])


def test_show_spells_out_special_tokens_and_the_report_names_the_eos(pack):
    from defrag.cli.tables import format_chunks

    mask = 259
    folder = pack([[*b"a" * 100, mask, *b"b" * 100], [*b"short"]], 256, bos=True)
    shown = format_chunks(folder.explain(0), folder.chunk_size)
    assert "<bos>short<eos>" in shown and "bbb<eos>" in shown
    assert shown.count("special tokens:") == 1
    assert "special tokens: 1 <bos>, 1 <mask>, 1 <eos>" in shown
    assert folder.report()["eos"] == {"id": 256, "token": "<eos>"}
    assert "EOS: <eos> (id 256)" in format_report(folder.report())
