"""This module turns the arguments of `compare` into the settings of each packing to be measured.

A configuration is one strategy with one retriever and its options, under a name such as
"related (bm25)". A sweep runs all configurations once for each value of one option. The module also
turns settings back into flags for `defrag pack`.
"""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from defrag.options import CompareOptions, Need, PlanOptions, RouteOptions
from defrag.plan.planner import STRATEGIES
from defrag.plan.retrieval import describe_retriever, uses_embeddings
from defrag.settings import OPTIONS, Settings, check_option_name, parse_option_value
from defrag.support.errors import DefragError, format_flag
from retrievers import Retriever

#: These strategies are part of every comparison.
BASELINES = ("random", "best-fit")
#: These options set the size of a buffer.
BUFFER_OPTIONS = ("buffer_size", "memory")

_PLANNING_OPTIONS = {*PlanOptions.__annotations__, *RouteOptions.__annotations__}
#: These options may differ between configurations. All others are shared.
PER_CONFIGURATION_OPTIONS = _PLANNING_OPTIONS - {"seed", "drop_last"}
#: These options can be given to `compare` for all configurations, or be swept.
SHARED_OPTIONS = {"chunk_size", *CompareOptions.__annotations__}

#: A retriever as a user gives it: as text that `--retriever` takes, as an object, or as a dict of
#: options that may have a "retriever" and a "name".
RetrieverSpec = str | Retriever | Mapping[str, object]
#: Several retrievers, in a list or by names of the user's own.
RetrieverSpecs = Sequence[RetrieverSpec] | Mapping[str, RetrieverSpec]
#: A parsed spec: its "retriever", its other options, and its "name" if it was given one.
RetrieverOptions = dict[str, Any]


class Sweep(NamedTuple):
    """The rounds of a comparison: one for each value of the swept option, or else a single one."""

    option: str | None
    #: The option's value in each round, as text.
    values: list[str]
    #: The settings that all configurations share in each round.
    base_settings: list[Settings]
    #: Whether routing by similarity was switched off, since it would do a larger buffer's work.
    disables_routing: bool


def parse_retrievers(specs: RetrieverSpecs | RetrieverSpec) -> list[RetrieverOptions]:
    """Return the options of each retriever that the user gave, after checking their names."""
    retrievers = []
    if isinstance(specs, Mapping):
        for name, spec in specs.items():
            retrievers += [options | {"name": name} for options in _parse_spec(spec)]
    else:
        for spec in as_list(specs):
            retrievers += _parse_spec(spec)

    for options in retrievers:
        for option in _without_name(options):
            check_option_name(option, OPTIONS)
            if option not in PER_CONFIGURATION_OPTIONS:
                raise DefragError(
                    f"{format_flag(option)} must be the same for all configurations, so it cannot be "
                    "set inside --retriever. Pass it as a flag of its own."
                )
    names = [options["name"] for options in retrievers if "name" in options]
    for name in names:
        if names.count(name) > 1:
            raise DefragError(
                f"Two configurations are named {name!r}. Give each --retriever its own name."
            )
    return retrievers


def parse_sweep(
    sweep: Mapping[str, Sequence[object]],
    shared_options: Mapping[str, Any],
    retrievers: list[RetrieverOptions],
) -> Sweep:
    """Check the `sweep` argument of `compare`, and return the settings of each round.

    `sweep` is empty, or maps one option to its values. `shared_options` includes "chunk_size".
    """
    if not sweep:
        return Sweep(None, [], [_make_settings(shared_options)], disables_routing=False)
    if len(sweep) > 1:
        raise DefragError(
            "--sweep takes one option at a time. To vary another, give each retriever its own value, "
            "as in --retriever strict=bm25,threshold=0.3."
        )
    spelling, raw_values = next(iter(sweep.items()))
    option = _to_option_name(spelling)
    _check_can_be_swept(option, shared_options, retrievers)
    values = list(dict.fromkeys(parse_option_value(option, value) for value in as_list(raw_values)))
    if not values:
        raise DefragError(
            f"--sweep has no values for {format_flag(option)}. List them as in --sweep {spelling}=A,B."
        )

    disables_routing = option in BUFFER_OPTIONS and "routing" not in shared_options
    if disables_routing:
        shared_options = {**shared_options, "routing": "random"}
    base_settings = [_make_settings({**shared_options, option: value}) for value in values]
    return Sweep(option, [str(value) for value in values], base_settings, disables_routing)


def build_configurations(
    base: Settings,
    strategies: list[str],
    retrievers: list[RetrieverOptions],
    link_field: str | None,
) -> dict[str, Settings]:
    """Return the settings of the baselines and of each strategy with each retriever, by name.

    A shared option in `base` goes to the configurations that can use it, and is refused if none
    can. With a `link_field`, each configuration that retrieves is added again with those links.
    """
    if not any(uses_embeddings(options["retriever"]) for options in retrievers):
        base.reject_options_that_need(Need.EMBEDDINGS, "without --retriever dense or hybrid")

    configurations = {}
    for strategy_name in [*BASELINES, *strategies]:
        shared = base.with_options(strategy=strategy_name)
        strategy = STRATEGIES[strategy_name]
        if not strategy.retrieves:
            configurations[strategy_name] = make_baseline_settings(base, strategy_name)
            continue
        # A strategy without a fill target ignores a shared one. Other options that it cannot use
        # stay, so that the planner refuses them.
        shared = shared.reset_options_that_need(
            strategy.unmet_needs(base.options["exact"]) & Need.FILL_TARGET
        )
        for options in retrievers:
            settings = _apply_retriever_options(shared, options)
            label = options.get("name") or _describe_options(options)
            name = f"{settings.options['strategy']} ({label})"
            while name in configurations and configurations[name] != settings:
                name += "'"
            configurations[name] = settings

    _check_shared_options_are_used(base, configurations)
    if link_field:
        for name, settings in list(configurations.items()):
            if STRATEGIES[settings.options["strategy"]].retrieves:
                configurations[f"{name} with links"] = settings.with_options(link_field=link_field)
    return configurations


def format_pack_flags(settings: Settings, tokenizer: str) -> str:
    """Return the flags that give `defrag pack` these settings, quoted for a shell.

    A retriever that is a Python object has no flag, so a comment at the end describes it.
    """
    retriever = settings.options["retriever"]
    words = ["--tokenizer", tokenizer, "--chunk-size", str(settings.chunk_size)]
    for option, value in settings.options.items():
        if option == "retriever" and not isinstance(retriever, str):
            continue
        if option == "strategy" or value != OPTIONS[option].default:
            words += _spell_flag(option, value)
    flags = shlex.join(words)
    if isinstance(retriever, str):
        return flags
    return f"{flags}  # in Python, with {describe_retriever(retriever, briefly=True)}"


def make_baseline_settings(settings: Settings, strategy: str) -> Settings:
    """Return the user's settings for another strategy, without the options that it cannot follow."""
    unmet_needs = STRATEGIES[strategy].unmet_needs(exact=False)
    return settings.with_options(strategy=strategy, exact=False).reset_options_that_need(
        unmet_needs
    )


def as_list(values: Any) -> list[Any]:
    """Return the items of a list, tuple or range. Any other value becomes a list of itself."""
    if isinstance(values, list | tuple | range):
        return list(values)
    return [values]


def _parse_spec(spec: object) -> list[RetrieverOptions]:
    """Return the options of the retrievers in one spec. Only a text can hold more than one."""
    if isinstance(spec, Mapping):
        return [{"retriever": "bm25", **spec}]
    if isinstance(spec, str):
        return _parse_retriever_flag(spec)
    return [{"retriever": spec}]


def _parse_retriever_flag(text: str) -> list[RetrieverOptions]:
    """Parse a value of `--retriever`, such as `bm25,lsa=dense,embeddings=lsa.npy`.

    A part `a=b` sets an option of the retriever before it, if that retriever has a name or if `a`
    is a known option. Otherwise it starts the retriever `b` under the name `a`. A part without a
    value starts a retriever that has no name.
    """
    retrievers: list[RetrieverOptions] = []
    for part in text.split(","):
        key, _, value = map(str.strip, part.partition("="))
        option = _to_option_name(key)
        if not value:
            retrievers.append({"retriever": key})
        elif retrievers and ("name" in retrievers[-1] or option in OPTIONS):
            check_option_name(option, OPTIONS)
            retrievers[-1][option] = parse_option_value(option, value)
        else:
            retrievers.append({"name": key, "retriever": value})
    return retrievers


def _to_option_name(spelling: str) -> str:
    """Turn "--buffer-size" or "buffer-size" into "buffer_size"."""
    return spelling.removeprefix("--").replace("-", "_")


def _without_name(options: RetrieverOptions) -> dict[str, Any]:
    """Return a retriever's options of `pack`, which are all of its keys but "name"."""
    return {option: value for option, value in options.items() if option != "name"}


def _check_can_be_swept(
    option: str, shared_options: Mapping[str, Any], retrievers: list[RetrieverOptions]
) -> None:
    """Refuse an option that is unknown, takes several values by itself, or is also given a value."""
    if option in ("seed", "strategy", "retriever"):
        flag = "--seeds" if option == "seed" else f"--{option}"
        raise DefragError(f"--sweep cannot vary the {option}. Use {flag} to try several.")
    check_option_name(option, SHARED_OPTIONS)
    default = None if option == "chunk_size" else OPTIONS[option].default
    is_set_for_all = shared_options.get(option, default) != default
    if is_set_for_all or any(option in options for options in retrievers):
        raise DefragError(
            f"{format_flag(option)} is swept, so it cannot be given too. Leave it out, or sweep "
            "another option."
        )


def _make_settings(options_with_size: Mapping[str, Any]) -> Settings:
    """Return checked settings from a dict that holds "chunk_size" among the options."""
    options = dict(options_with_size)
    chunk_size = options.pop("chunk_size")
    if chunk_size is None:
        raise DefragError(
            "The chunk size is missing. Pass --chunk-size, or try several with "
            "--sweep chunk-size=A,B."
        )
    return Settings.from_options(chunk_size, options)


def _apply_retriever_options(shared: Settings, options: RetrieverOptions) -> Settings:
    """Return the settings with one retriever's options, less the shared ones that it cannot use."""
    if not uses_embeddings(options["retriever"]):
        shared = shared.reset_options_that_need(Need.EMBEDDINGS)
    if "embeddings" in options:
        shared = shared.reset_options_that_need(Need.ENCODER)
    return shared.with_options(**_without_name(options))


def _describe_options(options: RetrieverOptions) -> str:
    """Return a label such as "bm25, threshold=0.2" for a retriever that the user did not name."""
    parts = [describe_retriever(options["retriever"], briefly=True)]
    for option, value in _without_name(options).items():
        if option not in ("retriever", "strategy"):
            parts.append(f"{option}={value}")
    return ", ".join(parts)


def _check_shared_options_are_used(base: Settings, configurations: Mapping[str, Settings]) -> None:
    """Refuse a shared option whose value has reached none of the configurations."""
    for option, value in base.options_that_need(~Need.NOTHING).items():
        if all(settings.options.get(option) != value for settings in configurations.values()):
            raise DefragError(
                f"{format_flag(option)} has no effect on any of these configurations. Leave it "
                "out, or add a strategy or a retriever that uses it."
            )


def _spell_flag(option: str, value: object) -> list[str]:
    """Return the words that set an option on the command line. A tuple repeats the flag."""
    if isinstance(value, tuple):
        return [word for item in value for word in _spell_flag(option, item)]
    if value is True:
        return [format_flag(option)]
    if value is False:
        return [format_flag(f"no_{option}")]
    return [format_flag(option), str(value)]
