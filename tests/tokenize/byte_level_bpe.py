"""A small byte-level BPE tokenizer for tests, written directly as a tokenizer.json.

The classes with which `tokenizers` builds one differ between its versions, and the quick tests must
pass with the newest too.
"""

import json

from support import unpack, write

BOS = "<s>"
END = "</s>"
TURN = "<|turn|>"

_PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHER_BYTES = [byte for byte in range(256) if byte not in _PRINTABLE_BYTES]
#: The byte that each of the ids 0 to 255 stands for.
BYTE_BY_ID = _PRINTABLE_BYTES + _OTHER_BYTES


def save_tokenizer(folder, single=f"{BOS} $A", merges=(), **config):
    """Save a tokenizer in a folder, and return the folder.

    `single` lists the special tokens around a text, which is "$A"; by default a BOS, as in Llama.
    The ids are those of the bytes, then of the `merges`, then of BOS, END, TURN and "<unk>".
    """
    alphabet = [chr(point) for point in (*_PRINTABLE_BYTES, *range(256, 256 + len(_OTHER_BYTES)))]
    tokens = [*alphabet, *map("".join, merges)]
    special = {token: i for i, token in enumerate([BOS, END, TURN, "<unk>"], start=len(tokens))}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    template = {
        "type": "TemplateProcessing",
        "single": [
            text if word == "$A" else {"SpecialToken": {"id": word, "type_id": 0}}
            for word in single.split()
        ],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {t: {"id": t, "ids": [i], "tokens": [t]} for t, i in special.items()},
    }
    definition = {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": token, "special": True, **flags} for token, i in special.items()
        ],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": {"type": "Sequence", "processors": [byte_level, template]},
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {token: i for i, token in enumerate(tokens)},
            "merges": [" ".join(pair) for pair in merges],
        },
    }
    write(folder / "tokenizer.json", json.dumps(definition))
    config = {"bos_token": BOS, "eos_token": END} | config
    write(folder / "tokenizer_config.json", json.dumps(config))
    return folder


def shown(folder):
    """Return a folder's documents as text, with each control token as B, E, T or U in braces."""
    letters = dict(zip(range(256, 260), ("{B}", "{E}", "{T}", "{U}"), strict=True))
    documents = unpack(folder.path).values()
    return ["".join(letters.get(t) or chr(BYTE_BY_ID[t]) for t in ids) for ids in documents]
