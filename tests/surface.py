"""The public surface as plain data: names, signatures, flags and JSON keys.

`python tests/surface.py > tests/fixtures/surface-VERSION.txt` records a release's.
"""

import inspect
import json
import tempfile
from pathlib import Path

from support import tiny_model, topical

import defrag
import defrag.training
import retrievers
from defrag._cli.commands import commands


def plain(value):
    is_plain = value is None or isinstance(value, str | int | float)
    return (
        value
        if is_plain
        else list(value)
        if isinstance(value, list | tuple)
        else type(value).__name__
    )


def parameters(function):
    found = {}
    for place, given in enumerate(inspect.signature(function).parameters.values()):
        where = place if given.kind == given.POSITIONAL_OR_KEYWORD else given.kind.name.lower()
        default = "required" if given.default is given.empty else repr(plain(given.default))
        found[given.name] = f"{where}, {default}"
    return found


def members(kind):
    """What a class of ours defines, without what it inherits from other libraries."""
    found = {}
    for base in kind.__mro__[::-1]:
        if base.__module__.split(".")[0] in ("defrag", "retrievers"):
            found |= dict.fromkeys(getattr(base, "__annotations__", ())) | vars(base)
    protocols = ("__call__", "__getitem__", "__init__", "__iter__", "__len__")
    return {
        name: parameters(getattr(kind, name)) if inspect.isfunction(value) else {}
        for name, value in found.items()
        if name in protocols or not name.startswith("_")
    }


def signatures():
    lazy = {"defrag.training": ["MegatronPackedDataset", "WeightedLossTrainer"]}
    found = {}
    for module in (defrag, defrag.training, retrievers):
        for name in [*module.__all__, *lazy.get(module.__name__, ())]:
            value = getattr(module, name)
            read = members if inspect.isclass(value) else parameters
            known = inspect.isclass(value) or inspect.isfunction(value)
            found[f"{module.__name__}.{name}"] = read(value) if known else {}
    return found


def flags():
    def facts(option):
        default = "required" if option.required else repr(plain(option.to_info_dict()["default"]))
        listed = [default, *getattr(option.type, "choices", ()), *["repeats"] * option.multiple]
        return {fact: {} for fact in listed}

    return {
        name: {flag: facts(option) for option in command.params for flag in option.opts}
        for name, command in commands.commands.items()
    }


def keys(value):
    if isinstance(value, list):
        return {"[]": keys(value[0])} if value else {}
    return {key: keys(inner) for key, inner in value.items()} if isinstance(value, dict) else {}


def results(folder):
    """What each function gives, which is also what its command prints under --json."""
    records, shape = topical(60), {"tokenizer": "bytes", "chunk_size": 512}
    packed = defrag.pack(records, folder / "a", **shape)
    blend = defrag.shuffle([packed, defrag.pack(records[:9], folder / "b", **shape)], folder / "c")
    return {
        "report": packed.report(),
        "blend report": blend.report(),
        "manifest": json.loads((packed.path / "manifest.json").read_text()),
        "blend manifest": json.loads((blend.path / "manifest.json").read_text()),
        "show": packed.explain(0),
        "trace": packed.trace(chunk=0),
        "verify": defrag.verify(packed),
        "export": defrag.export(packed, folder / "d", format="bin"),
        "compare": defrag.compare(records, **shape, model=tiny_model(), model_documents=2),
        "shares": defrag.training.PackedDataset(packed).shares(),
        "sample": dict(defrag.training.PackedDataset([packed])[0]),
    }


def surface():
    with tempfile.TemporaryDirectory() as scratch:
        return {"python": signatures(), "flags": flags(), "keys": keys(results(Path(scratch)))}


def as_lines(tree, path=""):
    """One line a fact, so that a surface that only grows keeps all its lines."""
    if not isinstance(tree, dict):
        return [f"{path} = {tree}"]
    return [
        line for key in tree for line in as_lines(tree[key], f"{path}/{key}") or [f"{path}/{key}"]
    ]


if __name__ == "__main__":
    print(*as_lines(surface()), sep="\n")
