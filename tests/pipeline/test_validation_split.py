"""Every command keeps duplicates and keep-together sets in one split, and loses no document."""

import random

import pytest
from support import jsonl, load, topical, write

import defrag
from defrag import DefragError

BASE = topical(300, words=(60, 90))


def ids_by_split(folder):
    return [{span["id"] for span in load(f"{folder.path}{end}")[1]} for end in ("", "-valid")]


def variants(records, mark, change):
    return [r | {"id": f"{r['id']}/{mark}", "text": change(r["text"])} for r in records]


def originals(ids):
    return {name.split("/")[0] for name in ids}


def test_exact_and_near_duplicates_share_a_split_across_buffers(pack, tmp_path, small_parts):
    short = [{"id": f"s{i}", "text": str(i)} for i in range(50)]  # too short for a 5-gram
    records = BASE + short + variants(BASE + short, "copy", str)
    for number in range(4):
        records += variants(BASE, number, lambda text, n=number: f"{text} more {n}")
    random.Random(0).shuffle(records)
    folder = pack(write(tmp_path / "a.jsonl", jsonl(records)), validation="20%", buffer_size=200)
    training, held = ids_by_split(folder)
    assert not originals(training) & originals(held) and len(training | held) == len(records)
    assert 0.13 < len(held) / len(records) < 0.27  # and not 74%, for any of six being drawn
    assert folder.report()["validation"]["near_duplicates"] == []
    assert held < ids_by_split(pack(records[::-1], validation="40%", seed=3))[1]


def test_keep_together_sets_share_a_split_through_a_duplicate_and_override_validation_by(pack):
    records = [r | {"repo": f"r{i // 3}"} for i, r in enumerate(BASE)]
    for i in range(0, 300, 6):
        records[i + 3]["text"] = records[i]["text"]
    held = ids_by_split(pack(records, validation="30%", keep_together="repo"))[1]
    assert all(len({f"d{i + k}" in held for k in range(6)}) == 1 for i in range(0, 300, 6))
    records = [r | {"repo": i // 2, "owner": i} for i, r in enumerate(BASE)]
    held = ids_by_split(
        pack(records, validation="30%", keep_together="repo", validation_by="owner")
    )[1]
    assert all((f"d{i}" in held) == (f"d{i + 1}" in held) for i in range(0, 300, 2))


def test_an_added_document_joins_the_split_of_its_packed_duplicate(pack, tmp_path):
    first = pack(BASE, validation="30%")
    training, held = ids_by_split(first)
    more = write(tmp_path / "b.jsonl", jsonl(variants(BASE, "new", lambda text: text + " more")))
    assert list(map(originals, ids_by_split(pack([first.path, more])))) == [training, held]


def test_merged_folders_hold_out_every_text_that_one_of_them_held_out(pack):
    one, other = (pack(variants(BASE, mark, str), validation="30%") for mark in "ab")
    training, held = ids_by_split(pack([one.path, other.path]))
    assert originals(held) == originals(ids_by_split(one)[1] | ids_by_split(other)[1])
    assert not originals(training) & originals(held)
    assert len(training | held) == 2 * len(BASE)


def test_a_duplicate_cluster_larger_than_the_validation_share_stays_in_training(pack):
    template = " ".join(record["text"] for record in BASE[:4])
    alike = [{"id": f"t{i}", "text": f"{template} {i}"} for i in range(100)]
    for share in ("5%", "20%"):
        assert not any(
            name[0] == "t" for name in ids_by_split(pack(BASE + alike, validation=share))[1]
        )
    with pytest.raises(DefragError, match=r"holds out none.*--validation-copies exact"):
        pack(alike, validation="20%")
    parted = pack(alike, validation="20%", validation_copies="exact")
    assert 10 < len(ids_by_split(parted)[1]) < 30
    assert ids_by_split(pack(parted.path, validation="21%"))[0]  # the choice is inherited


@pytest.mark.parametrize("options", [{}, {"keep_together": "folder"}])
def test_a_files_split_does_not_depend_on_how_its_path_is_spelled(
    pack, tmp_path, monkeypatch, options
):
    monkeypatch.chdir(tmp_path)
    files = [write(tmp_path / f"tree/{i // 2}/{i}.txt", r["text"]) for i, r in enumerate(BASE[:60])]

    def held(inputs):
        return {
            name.split("/")[-1] for name in ids_by_split(pack(inputs, validation=0.3, **options))[1]
        }

    spellings = (
        "./tree/*/*.txt",
        f"{tmp_path}/tree/",
        files,
        [f.relative_to(tmp_path) for f in files],
    )
    assert [held(inputs) for inputs in spellings] == [held("tree")] * 4


def test_no_command_brings_a_held_out_text_into_training(pack, tmp_path):
    source = write(tmp_path / "a.jsonl", jsonl(BASE))
    folder, how = pack(source, validation="30%"), {"tokenizer": "bytes", "chunk_size": 256}
    held, copies = ids_by_split(folder)[1], jsonl(variants(BASE, "copy", str))
    with pytest.raises(DefragError, match="listed as held out"):
        defrag.shuffle([folder, pack(source)], tmp_path / "blend")
    lone = defrag.shuffle(folder, tmp_path / "lone")
    with pytest.raises(DefragError, match="is missing its validation folder"):
        pack([lone.path, write(tmp_path / "b.jsonl", copies)])
    defrag.pack(source, folder.path, **how, validation="30%", overwrite=True, seed=1)
    write(source, jsonl(BASE) + copies)
    with pytest.raises(DefragError, match="lists as held out"):
        defrag.pack(source, folder.path, **how, validation="30%", overwrite=True)
    assert ids_by_split(folder)[1] == held
