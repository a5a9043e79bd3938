"""Programs written against a release keep working, and `help()` tells the truth."""

import ast
import inspect
import json
import pkgutil
import pydoc
import subprocess
import sys
import typing

import pytest
from support import FIXTURES

import defrag
from defrag.options import (
    AdvancedPackOptions,
    BatchOptions,
    ChoiceOptions,
    DatasetPackOptions,
    LayoutOptions,
    Need,
    PackOptions,
    StreamOptions,
    TrialOptions,
)
from defrag.settings import OPTIONS
from defrag.training import OnTheFlyStream, PackedStream


def test_type_checkers_see_the_same_public_names_as_programs():
    statements = ast.parse(inspect.getsource(defrag)).body
    (type_checking_block,) = [node for node in statements if isinstance(node, ast.If)]
    imported_from = {
        alias.name: statement.module
        for statement in type_checking_block.body
        for alias in statement.names
    }
    assert imported_from == defrag._LAZY_MODULES
    assert sorted(imported_from) == sorted(defrag.__all__) == dir(defrag)
    assert not hasattr(defrag, "Settings")


def test_every_public_name_resolves_without_importing_torch():
    program = "import sys; from defrag import *; print('torch' in sys.modules, *globals())"
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    imports_torch, *names = printed.split()
    assert imports_torch == "False"
    assert set(defrag.__all__) <= set(names)


def test_no_submodule_hides_a_public_name():
    """Importing a submodule sets the attribute of that name, and `__getattr__` is then not asked."""
    submodules = {module.name for module in pkgutil.iter_modules(defrag.__path__)}
    assert "pipeline" in submodules and not submodules & set(defrag.__all__)


def list_public_functions():
    """Return the public functions, and the public methods of the public classes."""
    functions = []
    for name in defrag.__all__:
        value = getattr(defrag, name)
        if inspect.isfunction(value):
            functions.append(value)
        elif inspect.isclass(value):
            for method_name, method in inspect.getmembers(value, inspect.isfunction):
                if method_name.endswith("__") or not method_name.startswith("_"):
                    functions.append(method)
    return functions


def find_defrag_classes(hint):
    """Yield the classes of defrag that a type hint mentions, as `list[Span]` mentions Span."""
    if inspect.isclass(hint) and hint.__module__.startswith("defrag."):
        yield hint
    for argument in typing.get_args(hint):
        yield from find_defrag_classes(argument)


def test_the_result_and_option_types_of_public_functions_are_public():
    classes = set()
    for function in list_public_functions():
        for parameter in ("return", "options"):
            classes.update(find_defrag_classes(function.__annotations__.get(parameter)))
    assert {defrag.DryRun, defrag.Span, defrag.Chunk, defrag.WorkerOptions} <= classes
    assert [cls for cls in classes if getattr(defrag, cls.__name__, None) is not cls] == []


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
    assert "routing (Literal['similar', 'random'] = 'similar'): Say how to divide" in shown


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
    layout = LayoutOptions.__annotations__.keys()
    assert TrialOptions.__annotations__.keys() == OPTIONS.keys() - choosing - layout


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
