# TEMPORARY ALIASES
from defrag.tokenize.tokenizer import TokenizerSource as TokenizerSource  # noqa
from defrag.tokenize.tokenizer import load_tokenizer as load_tokenizer
from defrag.tokenize.tokenizer import load_stored_tokenizer as stored_tokenizer  # noqa
from defrag.tokenize.tokenizer import find_token_id as token_id  # noqa
