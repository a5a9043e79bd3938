"""This module stops a run for what only an input as a whole can show.

Tokenizing notes signs about single records (see signs.py), and each block's summary counts them by
file. Here they are added up for each input. A check never changes or drops a record: it raises an
error that names the flag which decides, or words a warning.
"""

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from defrag.documents.table import BlockSummary
from defrag.read.splits import SPLIT_FIELD, TRAIN, infer_split
from defrag.read.where import WhereFilter
from defrag.support.errors import DefragError
from defrag.tokenize import signs
from defrag.tokenize.tokenizer import Tokenizer

#: Returns the name of the input that some records are from, given their block's position among
#: the summaries and their origin within the block.
NameInput = Callable[[int, int], str]

_TEXT_FILES = "the set of text files"
# An input looks templated if at least this share of its documents does, and more than one.
_MIN_TEMPLATED_SHARE = 0.1
# An error message lists at most this many field names or tokens.
_MAX_NAMES_SHOWN = 30
_MAX_TOKENS_SHOWN = 8


@dataclass
class InputSigns:
    """The counts of the signs in one input."""

    name: str
    is_packed: bool
    counts: Counter[str] = field(default_factory=Counter)
    #: The same for each of its files of records. Files that are one document each are not listed.
    counts_by_file: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    def list_parts(self) -> Iterator[tuple[str, Counter[str]]]:
        """Yield the name and the counts of each file, and then those of the whole input."""
        yield from self.counts_by_file.items()
        yield self.name, self.counts


def sum_by_input(blocks: Sequence[BlockSummary], name_input: NameInput) -> list[InputSigns]:
    """Add up the signs of these blocks for each input, in the order of the inputs.

    All files that are one document each count as one input, since a shell may name each of them.
    """
    inputs: dict[tuple[str, bool], InputSigns] = {}
    for position, block in enumerate(blocks):
        for origin, file, counts in block["tallies"]:
            key = (name_input(position, origin), block["is_repacked"])
            if not file and not block["is_repacked"]:
                key = (_TEXT_FILES, False)
            if key not in inputs:
                inputs[key] = InputSigns(*key)
            inputs[key].counts.update(counts)
            if file:
                inputs[key].counts_by_file[file].update(counts)
    return list(inputs.values())


def describe_files_of_both_kinds(blocks: Sequence[BlockSummary]) -> dict[str, str]:
    """Return a warning, by file, for each that holds both plain text and fine-tuning examples.

    That may be an accident, such as a conversation that was stored as its rendered text.
    """
    counts_by_file: dict[str, Counter[str]] = defaultdict(Counter)
    for block in blocks:
        if not block["is_repacked"]:
            for _, file, counts in block["tallies"]:
                counts_by_file[file].update(counts)

    warnings = {}
    for file, totals in counts_by_file.items():
        examples = totals[signs.EXAMPLE]
        texts = totals[signs.DOCUMENT] - examples
        if examples and texts:
            warnings[file] = (
                f"{file} holds both fine-tuning examples ({examples:,}) and plain texts ({texts:,}). "
                "Every token of a plain text is trained on. If that is not meant, correct those "
                "records, or leave them out with --where."
            )
    return warnings


# Rules that read a field


def check_where(
    where: WhereFilter, inputs: Sequence[InputSigns], blocks: Sequence[BlockSummary]
) -> None:
    """Raise if an input has no value in a field of --where, and loses records for that reason."""
    judged = [one for one in inputs if one.counts[signs.WHERE_APPLIED]]
    for name in where.fields:
        lacking = [one for one in judged if not one.counts[signs.WHERE_HAS_FIELD + name]]
        if judged and len(lacking) == len(judged) and not all(one.is_packed for one in judged):
            existing = dict.fromkeys(n for block in blocks for n in block.get("field_names", ()))
            shown = ", ".join(list(existing)[:_MAX_NAMES_SHOWN]) or "none"
            raise DefragError(
                f"--where cannot be applied, because no record has a value in the field {name!r}. "
                f"Check its spelling. The fields that were found are: {shown}."
            )

        for one in lacking:
            is_unjudged = one.counts[signs.WHERE_UNKNOWN] and name not in where.null_tested_fields
            # A folder's documents may well have had the field, so its absence says nothing of them.
            empties_folder = one.is_packed and not one.counts[signs.WHERE_TRUE]
            if is_unjudged or empties_folder:
                raise DefragError(
                    f"--where cannot judge {one.name}, because {_explain_absence(one, name)}. To "
                    f'keep its records, pass --where "{name} IS NULL OR ({where.text})". To drop '
                    "them, leave that input out."
                )


def check_mix(name: str, has_share_for_rest: bool, inputs: Sequence[InputSigns]) -> None:
    """Raise if an input has no value in the field of --mix, so that no share can name it.

    The share `*` covers such records. But a packed folder's documents may belong to other shares.
    """
    for one in _find_inputs_without(name, inputs):
        if one.is_packed:
            advice = f"Pack its text again with --keep-field {name}"
        elif not has_share_for_rest:
            advice = "Give such records a share with --share '*=SHARE'"
        else:
            continue
        raise DefragError(
            f"--mix {name} cannot assign {one.name} to a share, because "
            f"{_explain_absence(one, name)}. {advice}, or give each input a share with --mix input."
        )


def check_validation_field(name: str, inputs: Sequence[InputSigns]) -> None:
    """Raise if an input has no value in the field of --validation-by, so that its sets could part.

    Packed folders are checked before the run starts, since they may keep the splits that they have.
    """
    for one in _find_inputs_without(name, inputs):
        if not one.is_packed:
            raise DefragError(
                f"--validation-by {name} cannot split {one.name}, because "
                f"{_explain_absence(one, name)}. Name a field that every input has, or pack that "
                "input by itself with --validation and then use its folder as the input here."
            )


def _find_inputs_without(name: str, inputs: Sequence[InputSigns]) -> list[InputSigns]:
    return [
        one
        for one in inputs
        if one.counts[signs.DOCUMENT] and not one.counts[signs.HAS_FIELD + name]
    ]


def _explain_absence(one: InputSigns, name: str) -> str:
    reason = f"no record has a value in the field {name!r}"
    if one.is_packed:
        return f"{reason} (a packed folder has only the fields of --keep-field)"
    return reason


# The field `split`


def check_splits_are_not_mixed(inputs: Sequence[InputSigns], are_complete: bool) -> None:
    """Raise if held-out records would be packed with any others.

    Unless the inputs `are_complete`, others may yet follow, so any held-out record is an error.
    """
    total = _sum_counts(inputs)
    are_all_held_out = _count_details(total, signs.HELD_OUT_SPLIT).total() == total[signs.DOCUMENT]
    if are_complete and are_all_held_out:
        return
    for one in inputs:
        for name, counts in one.list_parts():
            held_out = _count_details(counts, signs.HELD_OUT_SPLIT)
            if held_out:
                raise DefragError(
                    f"The field {SPLIT_FIELD!r} puts {held_out.total():,} records of {name} in the "
                    f"{' or '.join(held_out)} split, and they could be packed with training data. "
                    "Pass --split train to leave them out, --split all to pack everything, or a "
                    "--where that reads that field."
                )


def check_split_can_be_chosen(wanted: str, inputs: Sequence[InputSigns]) -> None:
    """Raise if the field `split` of some file cannot say which records are `wanted`."""
    for one in inputs:
        for name, counts in one.counts_by_file.items():
            if infer_split(wanted) and counts[signs.OTHER_SPLIT] and not counts[signs.USUAL_SPLIT]:
                raise DefragError(
                    f"--split {wanted} would drop every record of {name} that has the field "
                    f"{SPLIT_FIELD!r}, but none of its values names a training or held-out split. "
                    "Pass --split all, and choose with --exclude or --where."
                )
            # Records that name no split count only as training data.
            unnamed = counts[signs.DOCUMENT] - counts[signs.HAS_SPLIT]
            if infer_split(wanted) == TRAIN:
                continue
            if unnamed and (counts[signs.HAS_SPLIT] or counts[signs.OTHER_SPLIT]):
                raise DefragError(
                    f"--split {wanted} cannot judge {unnamed:,} records of {name}, which have no "
                    f"value in the field {SPLIT_FIELD!r}. Choose the records with --where instead."
                )


# Special tokens and chat templates


def check_not_templated(inputs: Sequence[InputSigns], tokenizer: Tokenizer) -> None:
    """Raise if a file or an input looks as if a chat template or a repository layout had made it."""
    for one in [*inputs, InputSigns("the input", False, _sum_counts(inputs))]:
        # A lone document decides only if it is a whole input, and has more than a BOS or an EOS.
        is_lone_layout = one.counts[signs.HAS_LAYOUT_TOKEN] == one.counts[signs.DOCUMENT] == 1
        for name, counts in one.list_parts():
            templated = counts[signs.TEMPLATED]
            is_common = templated > 1 and templated >= _MIN_TEMPLATED_SHARE * counts[signs.DOCUMENT]
            if is_common or (is_lone_layout and templated):
                raise DefragError(
                    f"The text of {name} looks as if a chat template or a repository layout had made it: "
                    f"{templated:,} of its {counts[signs.DOCUMENT]:,} documents spell out special "
                    f"tokens. Pass {_suggest_control_tokens(counts, tokenizer)} to encode only "
                    "those as tokens, --allow-control-tokens to encode every special token as a "
                    "token, or --no-allow-control-tokens to keep them all as text."
                )


def _suggest_control_tokens(counts: Counter[str], tokenizer: Tokenizer) -> str:
    """Return the flags for the tokens that many of the templated texts spell."""
    spelled = _count_details(counts, signs.SPELLS)
    most = max(spelled.values(), default=0)
    tokens = [token for token, count in spelled.most_common(_MAX_TOKENS_SHOWN) if 10 * count > most]
    tokens = tokens or [tokenizer.decode([tokenizer.eos_id])]
    return " ".join(f"--control-token {shlex.quote(token)}" for token in tokens)


def _sum_counts(inputs: Sequence[InputSigns]) -> Counter[str]:
    total = Counter[str]()
    for one in inputs:
        total.update(one.counts)
    return total


def _count_details(counts: Counter[str], sign: str) -> Counter[str]:
    """Return the counts of a sign that ends in a colon, by what follows the colon."""
    return Counter(
        {name.removeprefix(sign): count for name, count in counts.items() if name.startswith(sign)}
    )
