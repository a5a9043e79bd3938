"""Make a trial's training corpus from the pool, which is a sample of the user's corpus.

The training corpus is a part of the pool. For a model that is trained from scratch, it is tokenized
again with a vocabulary that such a small model can afford. The pool's tokens and the trial's then
differ in length. Throughout, `token_ratio` is the estimated number of the pool's tokens for each of
the trial's.
"""

from dataclasses import replace
from importlib.util import find_spec

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from defrag.documents.buffer import Buffer
from defrag.documents.constraints import CONSTRAINT_OPTIONS
from defrag.plan.planner import Packer
from defrag.settings import Settings
from defrag.support.arrays import Array, group_rows_by_value, lengths_to_offsets
from defrag.support.errors import DefragError
from defrag.tokenize.backends import Vocabulary

#: The BPE is learned from this many of the pool's tokens. The limit bounds the time that takes.
_BPE_TRAINING_TOKENS = 1 << 24
#: This bounds the memory for tokenizing again.
_TOKENS_PER_ENCODING_BATCH = 1 << 24


def order_by_related_chunks(
    pool: Buffer, settings: Settings, token_ratio: float, threads: int
) -> Array:
    """Return the pool's rows in the order of a shuffled packing by the "related" strategy.

    A trial trains on the first documents of this order, which still have their related documents
    beside them. In a uniform sample few would. The user's grouping constraints are followed.
    """
    constraints = {name: settings.options.get(name) for name in CONSTRAINT_OPTIONS}
    packer = Packer(Settings.from_options(int(settings.chunk_size * token_ratio), constraints))
    plan = packer.plan_all(pool, threads)
    is_last_fragment = plan["start"] + plan["length"] == plan["doc_length"]
    return np.asarray(plan["doc"][is_last_fragment])


def truncate_documents(buffer: Buffer, max_tokens: float) -> Buffer:
    """Cut each document to its first `max_tokens`. Fine-tuning examples become plain text."""
    return replace(buffer, lengths=buffer.lengths.clip(max=int(max_tokens)), targets=None)


def take_first_documents(buffer: Buffer, tokens: float) -> Buffer:
    """Return the documents that, laid end to end, start within the first so many `tokens`."""
    starts = lengths_to_offsets(buffer.lengths)[:-1]
    return buffer.take(np.flatnonzero(starts < tokens))


def retokenize(training: Buffer, held_out: Buffer, vocabulary_size: int) -> tuple[Buffer, Buffer]:
    """Learn a BPE from the training documents, and return both buffers tokenized with it.

    The last id of the vocabulary is the EOS, which ends every document.
    """
    eos_id = vocabulary_size - 1
    texts = _decode_documents(take_first_documents(training, _BPE_TRAINING_TOKENS))
    bpe = _train_byte_level_bpe(texts, vocabulary_size - 1)
    # The EOS has no bytes, and neither have the ids that a small corpus leaves unused.
    pieces = Vocabulary.parse(bpe.to_str()).pieces
    pieces += (b"",) * (vocabulary_size - len(pieces))

    def encode(buffer: Buffer) -> Buffer:
        documents = []
        batch_numbers = lengths_to_offsets(buffer.lengths)[:-1] // _TOKENS_PER_ENCODING_BATCH
        for _, rows in group_rows_by_value(batch_numbers):
            for encoding in bpe.encode_batch(_decode_documents(buffer.take(rows))):
                documents.append(np.array([*encoding.ids, eos_id], np.uint16))
        lengths = np.array([len(document) for document in documents])
        return _with_tokens(replace(buffer, pieces=pieces), np.concatenate(documents), lengths)

    return encode(training), encode(held_out)


def restore_eos(buffer: Buffer, eos_id: int) -> Buffer:
    """Return a copy of the documents in which each ends in an EOS, also if it has been truncated."""
    documents = buffer.to_fragments()
    documents.tokens[documents.offsets[1:] - 1] = eos_id
    return _with_tokens(buffer, documents.tokens, buffer.lengths)


def _with_tokens(buffer: Buffer, tokens: Array, lengths: Array) -> Buffer:
    """Return the buffer's documents with other tokens, which lie end to end in one array."""
    return replace(
        buffer,
        arrays=[tokens],
        array_numbers=np.zeros_like(lengths),
        starts=lengths_to_offsets(lengths)[:-1],
        lengths=lengths,
    )


def check_bpe_can_be_trained() -> None:
    """Raise an error if the installed `tokenizers` has no trainers, as release 1.0 has none."""
    if find_spec("tokenizers.trainers") is None:
        raise DefragError(
            "A trial learns a BPE for its models, but the installed `tokenizers` cannot train one. "
            "Run `pip install 'tokenizers<1'`."
        )


def _train_byte_level_bpe(texts: list[str], vocabulary_size: int) -> Tokenizer:
    """Return a tokenizer of GPT-2's kind, whose merges are learned from these texts."""
    from tokenizers import trainers  # Not every release has this module.

    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary_size,
        min_frequency=2,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(texts, trainer)
    return bpe


def _decode_documents(buffer: Buffer) -> list[str]:
    documents = buffer.to_fragments()
    return [documents.text(row) for row in range(len(buffer))]
