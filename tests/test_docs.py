"""Every example in the README and the docs runs, a page at a time, in an empty folder.

A block with title="name" is saved under that name. A block in a language other than `sh` or
`python` is not run. Only what the page tells the user to install can be imported: see
`find_page_requirements` for the wordings that count.
"""

import ast
import os
import re
import subprocess
from itertools import groupby
from pathlib import Path

import pytest
from installs import create_environment, find_page_requirements
from support import jsonl, topical, write

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r'^```(sh|python|toml)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)


def name_page(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=name_page)
def test_every_example_on_a_page_runs(page, tmp_path, tmp_path_factory):
    records = topical(200, words=(10, 60))
    linked = (record | {"links": [f"d{i // 3}"]} for i, record in enumerate(records))
    write(tmp_path / "corpus.jsonl", jsonl(linked))
    turns = [
        [{"role": "user", "content": r["id"]}, {"role": "assistant", "content": r["text"]}]
        for r in topical(40, words=(3, 20))
    ]
    write(tmp_path / "chat.jsonl", jsonl({"messages": messages} for messages in turns))
    scripts = create_environment(
        find_page_requirements(page.read_text()), tmp_path_factory.mktemp("env")
    )
    environment = {**os.environ, "PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}"}
    environment.pop("PYTHONPATH", None)
    for (language, title), blocks in groupby(
        BLOCK.findall(page.read_text()), lambda block: block[:2]
    ):
        script = write(
            tmp_path / (title or f"example.{language}"), "".join(block[2] for block in blocks)
        )
        if language == "toml":
            continue
        runner = ["bash", "-e"] if language == "sh" else [scripts / "python"]
        done = subprocess.run(
            [*runner, script], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("After `pip install .` (extras: `dense`, `torch`)", "numpy"),
        ("It needs the `torch`\nextra.", "numpy torch accelerate"),
        ("`pip install '.[dense]'`, then `pip install torchdata`", "numpy torch faiss torchdata"),
    ],
)
def test_a_pages_examples_can_import_only_what_the_page_says_to_install(text, expected, tmp_path):
    names = ["numpy", "torch", "accelerate", "faiss", "torchdata", "trl", "pytest"]
    code = f"from importlib.util import find_spec; print(*filter(find_spec, {names}))"
    python = create_environment(find_page_requirements(text), tmp_path) / "python"
    assert subprocess.check_output([python, "-Ic", code], text=True).strip() == expected


@pytest.mark.parametrize("page", PAGES, ids=name_page)
def test_relative_links_point_to_files_that_exist(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("script", sorted(ROOT.glob("eval/**/*.py")), ids=lambda p: p.name)
def test_benchmarks_import_only_names_that_exist(script):
    """They take too long to run here, and a private name may change under them."""
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.ImportFrom) and re.match("defrag|retrievers", node.module or ""):
            exec(ast.unparse(node), {})
