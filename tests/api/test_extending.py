"""The extension recipes of docs/design.md work when they are applied to a copy of the source."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import jsonl, write

import defrag

ROOT = Path(__file__).parents[2]
RECIPE = re.compile(r'```py title="(.+?)"\n(.*?)```', re.DOTALL)
PATCH = re.compile(r'```diff title="(.+?)"\n(.*?)```', re.DOTALL)


@pytest.mark.full
def test_extending_the_source_as_the_design_doc_describes_works(tmp_path, records):
    for package in ("defrag", "retrievers"):
        shutil.copytree(ROOT / package, tmp_path / package)
    for path, source in RECIPE.findall((ROOT / "docs/design.md").read_text()):
        write(tmp_path / path, source)
    for path, patch in PATCH.findall((ROOT / "docs/design.md").read_text()):
        for before, added in re.findall(r"^ (.*\n)\+(.*\n)", patch, re.MULTILINE):
            source = (tmp_path / path).read_text()
            assert source.count(before) == 1
            write(tmp_path / path, source.replace(before, before + added))
    options = tmp_path / "defrag/options.py"
    for table, name in (
        ("Strategy", "in-order"),
        ("InputFormat", "poems"),
        ("ExportFormat", "ids"),
    ):
        head = f"{table}Name = Literal["
        options.write_text(options.read_text().replace(head, f"{head}{name!r},"))
    write(tmp_path / "a.poems", "one\n\ntwo")
    write(tmp_path / "a.jsonl", jsonl(records[:20]))
    for line in (
        "pack a.poems -o a --tokenizer bytes --chunk-size 8 --strategy in-order",
        "export a --format ids -o a-ids",
        "pack a.jsonl -o b --tokenizer bytes --chunk-size 2048 --retriever exact",
        "pack a.jsonl -o c --tokenizer bytes --chunk-size 2048 --every 2",
        "verify c a.jsonl",
    ):
        subprocess.run([sys.executable, "-m", "defrag", *line.split()], cwd=tmp_path, check=True)
    assert (tmp_path / "a-ids.txt").read_text() == "111 110 101 256 116 119 111 256\n"
    others = [len(record["text"]) + 1 for record in records[1:20:2]]
    ledger = defrag.PackedFolder(tmp_path / "c").report()["ledger"]
    assert ledger["tokens_left_out"] == {"passed over": sum(others)}
