"""`remove` and `shuffle` raise an error rather than miss a document or leave chunks out."""

import pytest
from support import cli, write

import defrag
from defrag import DefragError

NAMES = ["Notes/a.txt", "17", "https://example.org/page", "d1", "d2"]


def ids(path):
    return {name for chunk in defrag.PackedFolder(path) for name in chunk.ids}


@pytest.fixture
def folder(pack):
    return pack([{"id": name, "text": f"about {name}"} for name in NAMES], 32, strategy="pad")


def test_remove_accepts_ids_that_the_folder_lacks_and_can_be_repeated(folder):
    for wanted in (["d1", "x", "y"], ["d1", "x", "y"], ["d1"]):
        defrag.remove(folder.path, folder.path, ids=wanted, overwrite=True)
        assert ids(folder.path) == set(NAMES) - {"d1"}


@pytest.mark.parametrize(
    ("given", "held"),
    [
        ("./notes\\A.txt", 0),
        ("017", 1),
        ("17.0", 1),
        ("http://www.example.org/page/", 2),
        ('"d1"', 3),
    ],
)
def test_remove_refuses_an_id_that_the_folder_spells_differently(folder, tmp_path, given, held):
    with pytest.raises(DefragError, match=f"write '{NAMES[held]}'"):
        defrag.remove(folder, tmp_path / "out", ids=["d2", given])


def test_shuffle_needs_the_exhausted_option_if_its_weights_would_leave_chunks_out(
    folder, pack, tmp_path
):
    folders = [folder, pack([{"id": "other", "text": "other"}], 32)]
    with pytest.raises(DefragError, match=r"\d of 6 chunks would go unused.*--exhausted"):
        defrag.shuffle(folders, tmp_path / "out", weights=[1, 1])
    command = [
        "shuffle",
        *(own.path for own in folders),
        "-o",
        tmp_path / "out",
        "--weights",
        "1,1",
    ]
    assert "would go unused" in cli(*command, ok=False).stderr
    assert len(defrag.shuffle(folders, tmp_path / "stop", weights=[1, 1], exhausted="stop")) < 6
    whole = defrag.shuffle(folders, tmp_path / "all", weights=[1, 1], exhausted="reweigh")
    assert ids(whole) == {*NAMES, "other"}


def test_remove_refuses_a_path_id_that_is_relative_to_another_folder(pack, tmp_path):
    files = [write(tmp_path / "tree/a" / name, name) for name in ("b.txt", "c.txt")]
    for inputs, given in ((tmp_path / "tree", str(files[0])), (files, "a/b.txt")):
        with pytest.raises(DefragError, match=r"write '(a/)?b.txt'"):
            defrag.remove(pack(inputs), tmp_path / "out", ids=given)
