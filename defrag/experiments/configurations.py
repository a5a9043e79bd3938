"""From what the user names to the settings of each packing, and back to flags."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from defrag.options import OPTIONS, Need, PlanOptions, RouteOptions, Settings, refuse_unknown, typed
from defrag.plan.planner import STRATEGIES
from defrag.plan.retrieval import describe_retriever, embeds
from defrag.support.errors import DefragError, flag_of
from retrievers import Retriever

BASELINES = ("random", "best-fit")
#: The options that a contender may have of its own.
OWN_OPTIONS = {*PlanOptions.__annotations__, *RouteOptions.__annotations__} - {"seed", "drop_last"}

#: A name, a text as --retriever takes it, an object, or options with a "retriever" and a "name".
Entry = str | Retriever | Mapping[str, object]
Entries = Sequence[Entry] | Mapping[str, Entry]
_Own = dict[str, Any]


def entries_of(given: Entries | Entry) -> list[_Own]:
    """Each one's own options, with its "retriever", and its "name" if it was given one."""
    found = []
    if isinstance(given, Mapping):
        found = [own | {"name": name} for name in given for own in _options_of(given[name])]
    else:
        found = [own for entry in listed(given) for own in _options_of(entry)]
    for own in found:
        for name in own.keys() - {"name"}:
            refuse_unknown(name, OPTIONS)
            if name not in OWN_OPTIONS:
                raise DefragError(f"{flag_of(name)} is the same for all contenders")
    names = [own["name"] for own in found if "name" in own]
    for name in (name for name in names if names.count(name) > 1):
        raise DefragError(f"two contenders are named {name!r}")
    return found


def _options_of(entry: Any) -> list[_Own]:
    if isinstance(entry, Mapping):
        return [{"retriever": "bm25", **entry}]
    return list(_parsed(entry)) if isinstance(entry, str) else [{"retriever": entry}]


def _parsed(text: str) -> Iterator[_Own]:
    """As in `bm25,lsa=dense,embeddings=lsa.npy`. After a name, each `a=b` is an option."""
    own: _Own = {}
    for part in text.split(","):
        key, _, value = map(str.strip, part.partition("="))
        option = key.removeprefix("--").replace("-", "_")
        if value and own and ("name" in own or option in OPTIONS):
            refuse_unknown(option, OPTIONS)
            own[option] = typed(option, value)
            continue
        if own:
            yield own
        own = {"name": key, "retriever": value} if value else {"retriever": key}
    yield own


def listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, list | tuple | range) else [values]


def contenders_of(
    base: Settings, strategies: list[str], entries: list[_Own], link_field: str | None
) -> dict[str, Settings]:
    """With a `link_field`, each that retrieves also has a twin that follows it."""
    if not any(embeds(own["retriever"]) for own in entries):
        base.refuse(Need.EMBEDDINGS, "without --retriever dense or hybrid")
    found = {}
    for strategy in [*BASELINES, *strategies]:
        shared = base.but(strategy=strategy)
        if not (kind := STRATEGIES[strategy]).retrieves:
            found[strategy] = shared.but(exact=False).without(kind.lacks(exact=False))
            continue
        shared = shared.without(kind.lacks(base.options["exact"]) & Need.FILL_TARGET)
        for entry in entries:
            own = {option: value for option, value in entry.items() if option != "name"}
            settings = shared if embeds(own["retriever"]) else shared.without(Need.EMBEDDINGS)
            settings = (settings.without(Need.ENCODER) if "embeddings" in own else settings).but(
                **own
            )
            name = f"{settings.options['strategy']} ({entry.get('name') or _described(own)})"
            while name in found and found[name] != settings:
                name += "'"
            found[name] = settings
    for name, given in base.needing(~Need.NOTHING).items():
        if all(own.options.get(name) != given for own in found.values()):
            raise DefragError(f"{flag_of(name)} has no effect on any of these contenders")
    for name, settings in list(found.items()) if link_field else ():
        if STRATEGIES[settings.options["strategy"]].retrieves:
            found[f"{name} with links"] = settings.but(link_field=link_field)
    return found


def _described(own: _Own) -> str:
    others = (f"{name}={own[name]}" for name in own if name not in ("retriever", "strategy"))
    return ", ".join([describe_retriever(own["retriever"], True), *others])


def flags_of(settings: Settings, tokenizer: str) -> str:
    """What gives `pack` these settings, quoted for a shell."""
    words = ["--tokenizer", tokenizer, "--chunk-size", str(settings.chunk_size)]
    for name, value in settings.options.items():
        if name == "retriever" and not isinstance(value, str):  # an object has no flag
            continue
        if name == "strategy" or value != OPTIONS[name].default:
            for one in value if isinstance(value, tuple) else [value]:
                flag = flag_of(f"no_{name}" if one is False else name)
                words += [flag] if isinstance(one, bool) else [flag, str(one)]
    if isinstance(chosen := settings.options["retriever"], str):
        return shlex.join(words)
    return f"{shlex.join(words)}  # in Python, with {describe_retriever(chosen, True)}"
