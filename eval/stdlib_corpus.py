"""This module builds a corpus that every machine has, from Python's standard library.

Each top-level function or class is a record. Its topic is its module, and its links are the other
definitions of that module which it names.
"""

import ast
import json
import sys
import sysconfig
import tokenize
from collections.abc import Iterator
from pathlib import Path

_SKIPPED_DIRECTORIES = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}


def prepare_stdlib_corpus() -> str:
    """Return the path of the corpus as JSONL, and write it there first if it does not exist."""
    python_version = sys.version.split()[0]
    path = Path(__file__).parent.parent / "build" / f"stdlib-{python_version}.jsonl"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        lines = [json.dumps(record) + "\n" for record in _read_standard_library()]
        partial_path = path.with_suffix(".partial")
        partial_path.write_text("".join(lines), "utf-8")
        partial_path.replace(path)
    print(f"no corpus given; using the standard library's definitions, in {path}", file=sys.stderr)
    return str(path)


def _read_standard_library() -> Iterator[dict[str, object]]:
    """Yield the records of all modules, in the order of their paths."""
    root = Path(sysconfig.get_path("stdlib"))
    for file in sorted(root.rglob("*.py")):
        name_parts = file.relative_to(root).with_suffix("").parts
        if _SKIPPED_DIRECTORIES.isdisjoint(name_parts):
            yield from _read_definitions(file, ".".join(name_parts))


def _read_definitions(file: Path, module: str) -> Iterator[dict[str, object]]:
    """Yield a record for each top-level function and class of one module."""
    with tokenize.open(file) as source:
        lines = source.readlines()
    definitions = {
        node.name: node
        for node in ast.parse("".join(lines)).body
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
    }
    for name, definition in definitions.items():
        used_names = {node.id for node in ast.walk(definition) if isinstance(node, ast.Name)}
        linked_names = (used_names & definitions.keys()) - {name}
        yield {
            "id": f"{module}.{name}",
            "text": "".join(lines[definition.lineno - 1 : definition.end_lineno]),
            "topics": [module],
            "links": [f"{module}.{linked_name}" for linked_name in sorted(linked_names)],
        }
