"""Marks that say "do not train on this", on a record, a turn or a part of one, in any spelling."""

import re
from collections.abc import Mapping
from typing import Any

from .rows import Rows

# OpenAI's, axolotl's, ms-swift's, xtuner's, slime's, torchtune's, and those of KTO data.
_OFF_IF_FALSE = (
    "weight", "loss_weight", "loss_weights", "sample_weight", "loss_scale", "loss_mask",
    "step_loss_mask", "train", "training", "trainable", "output_with_loss", "kto_tag", "label", "labels",
    "loss",
)  # fmt: skip
_OFF_IF_TRUE = ("do_not_train", "no_loss", "masked", "ignore", "skip")
#: A true one hides a turn in some tools, and trains on it in others.
EITHER_WAY = "mask"
_MARKS = (*_OFF_IF_FALSE, *_OFF_IF_TRUE, EITHER_WAY)
_SPELLINGS = {name.replace("_", ""): name for name in _MARKS}
_NESTS = ("meta", "metadata")
# Beside a plain text these are a class, a measurement, or another step's flag.
_ONLY_OF_EXAMPLES = ("label", "labels", "loss", "masked", "ignore", "skip", EITHER_WAY)

_FALSE = re.compile(r"false|f|no|n|off|rejected|undesirable|0+([.,]0*)?(e.\d+)?|-\d\S*")
_TRUE = re.compile(r"true|t|yes|y|on|1([.,]0*)?(e.0+)?")


def turn_mark(turn: Mapping[str, Any]) -> str | None:
    """The name of its first mark that is against training on it."""
    for key, value in turn.items():
        name = _SPELLINGS.get(re.sub(r"^(is|should)(?=.)|[-_ ]", "", str(key).lower()), "")
        if name and _is_off(name, value):
            return name
        if key in _NESTS and isinstance(value, dict) and (found := turn_mark(value)):
            return found
    return None


def marked_records(rows: Rows, are_examples: bool, used: tuple[str, ...]) -> dict[int, str]:
    """What is against training on some of these rows. The `used` fields hold their documents."""
    ignored, found = used if are_examples else (*used, *_ONLY_OF_EXAMPLES), {}
    names = [name for name in _MARKS if name not in ignored]
    camel = [re.sub("_(.)", lambda letter: letter[1].upper(), n) for n in names if "_" in n]
    for name in rows.present([*names, *camel]):
        for row, value in enumerate(rows.field_values(name)):
            if _is_off(_SPELLINGS.get(name.lower(), name), value):
                advice = "--on-error skip leaves such out; if it means something else, rename it"
                found[row] = f"its {name!r} is {value!r:.40}, a mark not to train on it: {advice}"
    return found


def _is_off(name: str, value: Any) -> bool:
    if isinstance(value, list):
        return any(_is_off(name, one) for one in value)
    text = str(value).strip().lower()
    is_off_as_false = name not in _OFF_IF_TRUE and _FALSE.fullmatch(text)
    return bool(is_off_as_false or (name not in _OFF_IF_FALSE and _TRUE.fullmatch(text)))
