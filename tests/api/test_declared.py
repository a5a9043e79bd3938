"""Programs written against a release keep working, and `help()` tells the truth."""

import inspect
import json
import pydoc
import typing

import pytest
from support import FIXTURES

import defrag
from defrag.options import (
    AdvancedPackOptions,
    BatchOptions,
    ChoiceOptions,
    DatasetPackOptions,
    Need,
    PackOptions,
    StreamOptions,
    TrialOptions,
)
from defrag.settings import OPTIONS
from defrag.training import OnTheFlyStream, PackedStream


@pytest.mark.parametrize(
    ("function", "accepted"),
    [
        (defrag.pack, AdvancedPackOptions),
        (defrag.pack_dataset, DatasetPackOptions),
        (OnTheFlyStream, StreamOptions),
    ],
)
def test_help_lists_every_option_that_a_function_accepts(function, accepted):
    shown = pydoc.render_doc(function)
    assert all(f"{name} (" in shown for name in accepted.__annotations__)
    assert "routing (Literal['similar', 'random'] = 'similar'): How documents" in shown


@pytest.mark.parametrize(
    ("group", "lacking"),
    [
        (DatasetPackOptions, Need.PATHS | Need.ANY_FILES),
        (StreamOptions, Need.WHOLE_CORPUS),
        (
            BatchOptions,
            Need.WHOLE_CORPUS | Need.READING | Need.PATHS | Need.ANY_FILES | Need.PADDING,
        ),
    ],
)
def test_an_option_group_has_exactly_the_options_that_its_function_does_not_refuse(group, lacking):
    usable = [name for name, option in OPTIONS.items() if not option.needs & lacking]
    assert list(group.__annotations__) == usable


def test_the_everyday_parameters_of_pack_have_the_declared_defaults_and_are_described():
    parameters = inspect.signature(defrag.pack).parameters
    for name in PackOptions.__annotations__.keys() - AdvancedPackOptions.__annotations__.keys():
        assert parameters[name].default == OPTIONS[name].default
        assert f"\n    {name}: " in defrag.pack.__doc__


def test_advanced_and_trial_options_leave_out_only_what_they_should():
    everyday = {"text_field", "strategy", "retriever", "seed", "validation", "dedupe", "memory"}
    assert AdvancedPackOptions.__annotations__.keys() == OPTIONS.keys() - everyday
    choosing = ChoiceOptions.__annotations__.keys()
    assert TrialOptions.__annotations__.keys() == OPTIONS.keys() - choosing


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


def test_a_loader_state_saved_by_the_first_release_resumes():
    """The fixture was written by that release, and must never be generated again."""
    state = json.loads((FIXTURES / "format-1-stream-state.json").read_text())
    stream = PackedStream(FIXTURES / "format-1", batch_size=1, seed=3)
    stream.load_state_dict(state["state"])
    assert [sample["input_ids"].tolist() for sample in stream] == state["rest"] != []
