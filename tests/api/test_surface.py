"""Programs written against a release keep working, and `help()` tells the truth."""

import json
import pydoc
import typing

import pytest
from support import FIXTURES
from surface import as_lines, surface

import defrag
from defrag._options.options import PackOptions
from defrag.training import OnTheFlyStream, PackedStream


def test_no_name_argument_flag_or_key_of_a_release_is_gone():
    now = as_lines(surface())
    # An object that has gained members is still there.
    now += [line.rpartition("/")[0] for line in now]
    # And a flag or a keyword that was required may become optional.
    now += [line.rpartition("/")[0] + "/required" for line in now if line.startswith("/flags")]
    now += [line.replace("keyword_only, None", "keyword_only, required") for line in now]
    releases = list(FIXTURES.glob("surface-*.txt"))
    assert releases
    for release in releases:
        assert set(release.read_text().splitlines()) - set(now) == set()


def test_every_flag_of_a_release_is_still_a_keyword():
    lines = (FIXTURES / "surface-0.1.txt").read_text().splitlines()
    flags = {line.split("/")[3] for line in lines if line.startswith("/flags/pack/--")}
    own = {"output", "tokenizer", "chunk_size", "workers", "scheduler", "overwrite", "json"}
    assert {
        flag[2:].replace("-", "_") for flag in flags
    } - own <= PackOptions.__annotations__.keys()


@pytest.mark.parametrize("function", [defrag.pack, defrag.pack_dataset, OnTheFlyStream])
def test_help_lists_every_option(function):
    shown = pydoc.render_doc(function)
    assert all(f"{name} (" in shown for name in PackOptions.__annotations__)
    assert "routing (Literal['similar', 'random'] = 'similar'): How documents" in shown


def test_results_have_the_keys_that_they_declare(packed, records, tmp_path):
    def check(value, hint):
        if isinstance(value, list) or typing.get_origin(hint) is dict:
            for item in value if isinstance(value, list) else value.values():
                check(item, typing.get_args(hint)[-1])
            return
        for kind in filter(typing.is_typeddict, [hint, *typing.get_args(hint)]):
            if isinstance(value, dict):
                assert kind.__required_keys__ <= value.keys() <= kind.__annotations__.keys()
                for key, inner in value.items():
                    check(inner, typing.get_type_hints(kind)[key])

    calls = [
        (packed.report, (), {}),
        (packed.explain, (0,), {}),
        (packed.trace, (), {"doc": 1}),
        (defrag.verify, (packed,), {}),
        (defrag.export, (packed, tmp_path / "a"), {"format": "bin"}),
        (defrag.compare, (records,), {"tokenizer": "bytes", "chunk_size": 1024}),
    ]
    for function, arguments, options in calls:
        check(function(*arguments, **options), function.__annotations__["return"])
        assert "Result:" in function.__doc__


def test_a_loaders_state_of_the_first_release_resumes():
    """Written by that release. Never write it again."""
    state = json.loads((FIXTURES / "format-1-stream-state.json").read_text())
    stream = PackedStream(FIXTURES / "format-1", batch_size=1, seed=3)
    stream.load_state_dict(state["state"])
    assert [sample["input_ids"].tolist() for sample in stream] == state["rest"] != []
