# Temporary, until the callers use `build_components`.
from defrag.inheritance import RunSettings
from defrag.pipeline import build_components
from defrag.pipeline import describe_settings as describe_settings
from defrag.plan.planner import Packer
from defrag.tokenize.tokenizer import Tokenizer


class Setup:
    def __init__(self, packer: Packer, tokenizer: Tokenizer, heritage: RunSettings) -> None:
        parts = build_components(heritage, packer, tokenizer)
        self.packer, self.tokenizer, self.settings = packer, tokenizer, packer.settings
        self.tokenizing, self.chunk_format = parts.tokenizing, parts.chunk_format
        self.pad_id = parts.chunk_format.pad_id
