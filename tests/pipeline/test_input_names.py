"""Under --mix input, a share names an input however its path is spelled, and nothing above it."""

from pathlib import Path

import pytest
from support import jsonl, load, write

import defrag

FILES = ["web.jsonl", "code.jsonl", "books/2023/part.jsonl", "books/2024/part.jsonl"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Work in a folder that lies below one called `code`. A record's id is its file's name."""
    project = tmp_path / "code" / "stage [1]"
    for name in FILES:
        write(project / name, jsonl({"id": name, "text": f"{name} {n}"} for n in range(10)))
    monkeypatch.chdir(project)
    return project


def covered(pack, inputs, value):
    """Return the files whose documents a share of this value covers."""
    folder = pack(list(map(Path, inputs)), mix="input", share={value: 1}, strategy="best-fit")
    return sorted({span["id"] for span in load(folder.path)[1]})


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("code", ["code.jsonl"]),
        ("./code.jsonl", ["code.jsonl"]),
        ("*od*", ["code.jsonl"]),
        ("books", FILES[2:]),
        ("books/*.jsonl", FILES[2:]),
        ("2024", FILES[3:]),
    ],
)
def test_a_share_covers_the_same_files_for_every_spelling(pack, project, value, expected):
    for prefix in ("", f"{project}/", f"../../code/{project.name}/"):
        inputs = [prefix + name for name in ("web.jsonl", "code.jsonl", "books")]
        assert covered(pack, inputs, value) == expected
    assert covered(pack, ["."], value) == expected
    assert covered(pack, ["*"], value) == expected


@pytest.mark.parametrize("inputs", [["books/*/*.jsonl"], FILES[2:]])
def test_a_folder_above_the_inputs_is_named_only_by_a_pattern(pack, inputs):
    assert covered(pack, inputs, "2024/*") == FILES[3:]
    for value in ("books", "code", "missing"):
        with pytest.raises(defrag.DefragError, match=f"--share {value} names no input"):
            covered(pack, inputs, value)


def test_a_name_that_fits_several_inputs_is_refused(pack):
    with pytest.raises(defrag.DefragError, match=r"2023/part\.jsonl, 2024/part\.jsonl"):
        covered(pack, FILES, "part")
    assert covered(pack, FILES, "part*") == FILES[2:]


def test_a_packed_folder_is_not_confused_with_the_file_that_it_came_from(pack):
    defrag.pack("web.jsonl", "web", tokenizer="bytes", chunk_size=256)
    assert covered(pack, ["web", "code.jsonl"], "web") == ["web.jsonl"]


def test_a_share_names_a_source_of_a_blend(pack):
    for name in ("web", "code"):
        defrag.pack(f"{name}.jsonl", f"code/{name}", tokenizer="bytes", chunk_size=256)
    defrag.shuffle(["code/web", "code/code"], "blend")
    assert covered(pack, ["blend"], "code") == ["code.jsonl"]
