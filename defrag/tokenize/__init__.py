"""The tokenize step turns blocks of records into blocks of tokens.

Start with blocks.py, which drives the step. It uses documents.py to convert the records of each
layout, and tokenizer.py to load the tokenizer and encode texts with the back ends of backends.py
and fast.py. The other files serve inputs that are not plain text: template.py is for
--text-template, and examples.py, messages.py and chat.py are for fine-tuning examples.
content_hash.py defines the hash that every record is given, and rejected.py computes it for those
that --where or --split (see split_field.py) leaves out.

No guess changes a record. rival_fields.py stops at a record that holds two different documents, and
input_checks.py at an input whose records together show one of the signs in signs.py.
"""
