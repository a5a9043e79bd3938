"""`remove` and `shuffle` ask before they leave what was to go, or lose what was to stay."""

import pytest

import defrag
from defrag import DefragError

NAMES = ["Notes/a.txt", "17", "https://example.org/page", "d1", "d2"]


def ids(path):
    return {name for chunk in defrag.PackedFolder(path) for name in chunk.ids}


@pytest.fixture
def folder(pack):
    return pack([{"id": name, "text": f"about {name}"} for name in NAMES], 32, strategy="pad")


@pytest.mark.parametrize("wanted", [["d9"], ["d1", "d9"]], ids=str)
def test_an_id_that_matches_nothing_stops_a_removal(folder, wanted, tmp_path):
    with pytest.raises(DefragError, match=r"such as 'd9'.*--missing-ok"):
        defrag.remove(folder.path, folder.path, ids=wanted, overwrite=True)
    assert ids(folder.path) == set(NAMES)
    assert defrag.remove(folder, tmp_path / "out", ids=wanted, missing_ok=True)["unmatched"] == [
        "d9"
    ]


def test_a_list_for_many_folders_runs_and_runs_again(folder):
    for wanted in (["d1", "x", "y"], ["d1", "x", "y"], ["d1"]):
        defrag.remove(folder.path, folder.path, ids=wanted, overwrite=True)
        assert ids(folder.path) == set(NAMES) - {"d1"}


def test_a_list_is_not_taken_for_done_on_one_side_alone(pack, tmp_path):
    records = [{"id": f"d{i}", "text": f"text {i}"} for i in range(40)]
    split = pack(records, 32, strategy="pad", validation="30%")
    lone = defrag.shuffle(split, tmp_path / "lone")
    wanted = [min(ids(lone)), *ids(f"{split.path}-valid")]
    with pytest.raises(DefragError, match="match nothing"):
        defrag.remove(lone, tmp_path / "out", ids=wanted)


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
def test_another_spelling_of_an_id_always_stops_it(folder, tmp_path, given, held):
    with pytest.raises(DefragError, match=f"write '{NAMES[held]}'"):
        defrag.remove(folder, tmp_path / "out", ids=["d2", given], missing_ok=True)


@pytest.mark.parametrize("text", ["short", "several chunks long " * 9])
def test_a_copy_under_another_id_stops_it(pack, tmp_path, text):
    texts = {"a": text, "copy": text, "as long": text[:-1] + "!"}
    folder = pack([{"id": name, "text": own} for name, own in texts.items()], 32, strategy="random")
    with pytest.raises(DefragError, match=r"--keep-copies: 'copy'$"):
        defrag.remove(folder, tmp_path / "out", ids="a")
    defrag.remove(folder, tmp_path / "both", ids=["a", "copy"])
    defrag.remove(folder, tmp_path / "one", ids="a", keep_copies=True)
    assert (ids(tmp_path / "both"), ids(tmp_path / "one")) == ({"as long"}, {"copy", "as long"})


def test_weights_that_would_leave_chunks_out_need_a_choice(folder, pack, tmp_path):
    folders = [folder, pack([{"id": "other", "text": "other"}], 32)]
    with pytest.raises(DefragError, match=r"--exhausted stop to leave \d of 6 chunks out"):
        defrag.shuffle(folders, tmp_path / "out", weights=[1, 1])
    assert len(defrag.shuffle(folders, tmp_path / "stop", weights=[1, 1], exhausted="stop")) < 6
    whole = defrag.shuffle(folders, tmp_path / "all", weights=[1, 1], exhausted="reweigh")
    assert ids(whole) == {*NAMES, "other"}
