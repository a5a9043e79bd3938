"""The help is consistent, the generated references match the code, and the manual builds as a site."""

import html
import inspect
import json
import os
import re
import shlex
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import click
import pytest

from defrag.cli.commands import commands

ROOT = Path(__file__).parent.parent


def run_module(*arguments, **environment):
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    if done.returncode != 0:
        pytest.fail(done.stderr, pytrace=False)


def test_the_generated_references_are_not_stale():
    """The generator's message gives the command that updates them. The terminal's width is irrelevant."""
    run_module("docs_tools.generate_reference", "--check", COLUMNS="40")


@pytest.mark.full
def test_the_python_reference_has_every_public_name_and_member():
    """The generator only reads the source, so this compares its page with the imported objects."""
    import defrag.training
    import retrievers

    page = (ROOT / "docs/reference/python.md").read_text(encoding="utf-8")
    for package in (defrag, defrag.training, retrievers):
        for name in package.__all__:
            heading = re.escape(f"`{package.__name__}.{name}`")
            section = re.search(rf"^### [^\n]*{heading}\n(.*?)^###? ", page, re.M | re.S)
            assert section, name
            value = getattr(package, name)
            expected = []
            if inspect.isfunction(value):
                expected = list(inspect.signature(value).parameters)
            elif inspect.isclass(value):
                methods = [key for key, member in vars(value).items() if is_method(member)]
                keys = value.__annotations__ if issubclass(value, dict) else []
                expected = [key for key in [*methods, *keys] if not key.startswith("_")]
            assert set(expected) <= set(re.findall(r"\w+", section[1])), name


def is_method(member):
    return inspect.isfunction(member) or isinstance(member, property | classmethod | staticmethod)


def test_a_flag_has_the_same_first_sentence_in_every_command():
    meanings = defaultdict(set)
    for command in commands.commands.values():
        for flag in command.params:
            if isinstance(flag, click.Option):
                first_sentence = flag.help.partition(". ")[0].removesuffix(".")
                meanings[max(flag.opts, key=len)].add(first_sentence)
    # In `export` these two describe the output, and everywhere else the input.
    assert {flag for flag in meanings if len(meanings[flag]) > 1} == {"--format", "--separator"}


@pytest.mark.parametrize("name", sorted(commands.commands.keys() - {"warm"}))
def test_each_command_has_an_example_that_it_can_parse(name):
    command = commands.commands[name]
    examples = re.findall(rf"^ +defrag {name} (.+)", command.help, re.MULTILINE)
    assert examples
    for example in examples:
        command.make_context(name, shlex.split(example))


@pytest.mark.full
def test_the_manual_builds_as_a_site_with_search(tmp_path):
    run_module("mkdocs", "build", "--strict", "--site-dir", tmp_path)
    index = json.loads((tmp_path / "search/search_index.json").read_text(encoding="utf-8"))
    assert "reference/command-line/#defrag-pack" in {entry["location"] for entry in index["docs"]}

    for file in tmp_path.rglob("index.html"):
        page = file.read_text(encoding="utf-8")
        assert not re.search(r'<(?:script|link|img)\b[^>]*(?:src|href)="(?:https?:)?//', page), file
        assert "```" not in page, f"{file} has a fenced block that was not rendered."
        headings = re.findall(r'<h\d id="([^"]+)">(.*?)(?:<a class="headerlink"|</h\d>)', page)
        anchors = [anchor for anchor, _ in headings]
        assert anchors == make_github_anchors(title for _, title in headings), file


def make_github_anchors(titles):
    """Return GitHub's anchors for a page's headings. It numbers repeated ones unlike MkDocs."""
    anchors = []
    counts = Counter()
    for title in titles:
        text = html.unescape(re.sub(r"<[^>]+>", "", title))
        slug = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
        anchors.append(f"{slug}-{counts[slug]}" if counts[slug] else slug)
        counts[slug] += 1
    return anchors
