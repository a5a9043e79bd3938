"""This module names the signs that tokenizing notes about single records.

A sign never changes what happens to a record. Each block's summary counts the signs by file, and
input_checks.py decides from the sums over a whole input whether the run must stop. A name that ends
in a colon is completed with a field, a value or a token.
"""

#: For each sign, the rows of a block that show it.
Signs = dict[str, list[int]]

#: The record has tokens.
DOCUMENT = "document"
#: The document is a fine-tuning example, and not plain text.
EXAMPLE = "example"
#: The record is a conversation, and one that lists tools.
CONVERSATION = "conversation"
LISTS_TOOLS = "lists tools"
#: The document has a value in this field of --mix or --validation-by.
HAS_FIELD = "has field:"

#: --where was applied to the record. It was true, or it was NULL.
WHERE_APPLIED = "where applied"
WHERE_TRUE = "where true"
WHERE_UNKNOWN = "where unknown"
#: The record has a value in this field of --where.
WHERE_HAS_FIELD = "where has field:"

#: The document's field `split` has a value, and that names this held-out split.
HAS_SPLIT = "has split"
HELD_OUT_SPLIT = "held-out split:"
#: The record's field names a training or a held-out split, whether or not it was rejected.
USUAL_SPLIT = "usual split"
#: --split rejected the record.
OTHER_SPLIT = "other split"

#: The text looks like the output of a template, and it spells this special token.
TEMPLATED = "templated"
SPELLS = "spells:"
#: Such a text has a token that marks a role or a file. Prose has those less often than an EOS.
HAS_LAYOUT_TOKEN = "has layout token"
