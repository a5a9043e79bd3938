"""This module measures a pretrained model's loss on the same tokens under several packings.

`compare --model` uses it. Each attention span is run through the model by itself, which gives what
a model that isolates attention spans computes for it in a chunk. Attention spans that several
packings have in common are run only once.
"""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from defrag.documents.buffer import Buffer
from defrag.experiments.results import ContextGain, ContextGainRow, Estimate
from defrag.folder.shards import mark_attention_starts
from defrag.options import StrPath
from defrag.settings import Settings
from defrag.support.arrays import Array, lengths_to_offsets, make_rng
from defrag.support.errors import DefragError, first_line, import_extra, with_progress
from defrag.tokenize.tokenizer import Tokenizer

#: A causal language model of `transformers`. That library is optional, so the type is left open.
LanguageModel: TypeAlias = Any

# A token counts as copied if it ends an n-gram of this length that an earlier fragment has.
_COPIED_NGRAM_LENGTH = 4
# Only so many chunks' worth of a document is scored, so that one book cannot take all the time.
_MAX_SCORED_CHUNKS = 4
_BOOTSTRAP_DRAWS = 2000


class PackingView(NamedTuple):
    """A packing's name, and the attention mode under which the model reads it."""

    name: str
    attention: str


#: Gains are measured against these two views.
RANDOM_VIEW = PackingView("random", "chunk")
ALONE_VIEW = PackingView("each document alone", "document")


class _BufferFragment(NamedTuple):
    """A fragment: `length` tokens from `start` on, of the document in row `doc` of the buffer."""

    doc: int
    start: int
    length: int


#: The fragments that one fragment can attend to, in order, with that fragment itself last.
_Prefix: TypeAlias = tuple[_BufferFragment, ...]


class _TokenScores(NamedTuple):
    """Two arrays with an entry for each token."""

    #: The loss in nats, or NaN for a token that has nothing before it to be predicted from.
    losses: Array
    #: Whether the token ends an n-gram that an earlier fragment of its attention span has.
    is_copied: Array


class _ScoredDocuments(NamedTuple):
    """The documents whose tokens are scored."""

    #: Their rows in the buffer, ascending.
    docs: Array
    #: How many tokens of each are scored, from its beginning.
    lengths: Array
    #: Where each one's tokens begin when those of all are put end to end, and then the total.
    offsets: Array


def load_model(
    model: StrPath | LanguageModel, tokenizer: Tokenizer, chunk_size: int
) -> LanguageModel:
    """Load a model by its name or path if need be, and check that it fits the tokens and chunks."""
    torch = import_extra("torch", "torch")
    import_extra("transformers", "torch")
    if isinstance(model, torch.nn.Module):
        name = getattr(model, "name_or_path", "")
        loaded = model
    else:
        name = str(model)
        loaded = _load_pretrained(name, tokenizer)
        loaded = loaded.to("cuda" if torch.cuda.is_available() else "cpu")

    if tokenizer.vocab_size > len(loaded.get_input_embeddings().weight):
        raise DefragError(
            f"The model {name} has a smaller vocabulary than the tokenizer {tokenizer.name}. Pass the "
            "model's own tokenizer with --tokenizer."
        )
    max_positions = getattr(loaded.config, "max_position_embeddings", chunk_size)
    if chunk_size > max_positions:
        raise DefragError(
            f"The model {name} reads at most {max_positions} tokens, but a chunk has {chunk_size}. "
            "Lower --chunk-size."
        )
    return loaded


def measure_context_gain(
    model: LanguageModel,
    buffer: Buffer,
    views: Mapping[PackingView, Array],
    settings: Settings,
    document_count: int,
    *,
    progress: bool,
) -> ContextGain:
    """Return the model's loss under each view, on `document_count` documents drawn from the buffer.

    `views` has a plan of the buffer for each view, and must include RANDOM_VIEW and ALONE_VIEW.
    `settings` gives the seed and the chunk size.
    """
    rng = make_rng(settings.options["seed"], "context gain")
    docs = np.sort(rng.permutation(len(buffer))[:document_count])
    lengths = np.minimum(buffer.lengths[docs], _MAX_SCORED_CHUNKS * settings.chunk_size)
    documents = _ScoredDocuments(docs, lengths, lengths_to_offsets(lengths))

    prefixes_by_view = {
        view: _list_prefixes(plan, view.attention, documents) for view, plan in views.items()
    }
    all_prefixes = [prefix for prefixes in prefixes_by_view.values() for prefix in prefixes]
    scores_by_prefix = _score_prefixes(model, buffer, all_prefixes, progress=progress)
    scores_by_view = {
        view: _arrange_by_document(prefixes, scores_by_prefix, documents)
        for view, prefixes in prefixes_by_view.items()
    }

    # A token counts only if every view predicts it, so the first of any attention span does not.
    is_counted = np.all([np.isfinite(scores.losses) for scores in scores_by_view.values()], axis=0)
    if not is_counted.any():
        raise DefragError(
            "The sampled documents are too short to score, because the model cannot predict a "
            "fragment's first token. Raise --model-documents, or use longer documents."
        )
    bootstrap = _Bootstrap(documents, is_counted, rng)

    rows: list[ContextGainRow] = []
    for view, scores in scores_by_view.items():
        saved_over_random = scores_by_view[RANDOM_VIEW].losses - scores.losses
        saved_over_alone = scores_by_view[ALONE_VIEW].losses - scores.losses
        row: ContextGainRow = {
            "name": view.name,
            "attention": view.attention,
            "loss": float(scores.losses[is_counted].mean()),
            "over_random": bootstrap.estimate(saved_over_random, is_counted),
            "over_alone": bootstrap.estimate(saved_over_alone, is_counted),
            "over_alone_copied": bootstrap.estimate(saved_over_alone, scores.is_copied),
            "over_alone_not_copied": bootstrap.estimate(saved_over_alone, ~scores.is_copied),
        }
        rows.append(row)
    return {
        "model": getattr(model, "name_or_path", "") or type(model).__name__,
        "documents": len(docs),
        "tokens": int(is_counted.sum()),
        "rows": rows,
    }


def compute_token_losses(model: LanguageModel, tokens: Array, length: int) -> Array:
    """Return the model's loss in nats on each of the last `length` tokens, given those before it.

    The very first token of `tokens` cannot be predicted, so its loss is NaN.
    """
    import torch

    token_ids = torch.from_numpy(tokens.astype(np.int64)).to(model.device)
    predicted_count = int(min(length, len(tokens) - 1))
    losses = np.full(length, np.nan)
    if predicted_count == 0:
        return losses
    with torch.no_grad():
        output = model(
            input_ids=token_ids[None, :-1], use_cache=False, logits_to_keep=predicted_count
        )
        logits = output.logits[0, -predicted_count:].float()
        labels = token_ids[-predicted_count:]
        cross_entropies = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    losses[-predicted_count:] = cross_entropies.cpu().numpy()
    return losses


def find_copied_tokens(tokens: Array, length: int) -> Array:
    """Return whether each of the last `length` tokens ends an n-gram that the earlier tokens have.

    Only n-grams that lie wholly within the last `length` tokens are looked for.
    """
    is_copied = np.zeros(length, bool)
    if min(length, len(tokens) - length) < _COPIED_NGRAM_LENGTH:
        return is_copied
    earlier_ngrams = set(_list_ngrams(tokens[:-length]))
    ngrams = _list_ngrams(tokens[-length:])
    is_copied[_COPIED_NGRAM_LENGTH - 1 :] = [ngram in earlier_ngrams for ngram in ngrams]
    return is_copied


def _list_ngrams(tokens: Array) -> list[tuple[int, ...]]:
    return [tuple(ngram) for ngram in sliding_window_view(tokens, _COPIED_NGRAM_LENGTH).tolist()]


def _load_pretrained(name: str, tokenizer: Tokenizer) -> LanguageModel:
    """Load a model in float32, and check that its own tokenizer gives every token the same id."""
    import torch
    import transformers

    try:
        model_vocabulary = transformers.AutoTokenizer.from_pretrained(name).get_vocab()
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise DefragError(f"The model {name!r} cannot be loaded: {first_line(error)}") from error
    for token, token_id in tokenizer.vocabulary.ids.items():
        if model_vocabulary.get(token) != token_id:
            raise DefragError(
                f"The model {name} has another vocabulary than the tokenizer {tokenizer.name}. Pass "
                f"--tokenizer {name}."
            )
    return model


def _list_prefixes(plan: Array, attention: str, documents: _ScoredDocuments) -> list[_Prefix]:
    """Return what each fragment with scored tokens can attend to in this plan, itself included."""
    opens_attention = mark_attention_starts(plan["chunk"], plan["group"], attention)
    first_visible_row = np.maximum.accumulate(np.where(opens_attention, np.arange(len(plan)), 0))

    rows = np.flatnonzero(np.isin(plan["doc"], documents.docs))
    scored_lengths = documents.lengths[np.searchsorted(documents.docs, plan["doc"][rows])]
    rows = rows[plan["start"][rows] < scored_lengths]

    fragments = plan[["doc", "start", "length"]]
    prefixes = []
    for row in rows:
        visible = fragments[first_visible_row[row] : row + 1].tolist()
        prefixes.append(tuple(_BufferFragment(*fragment) for fragment in visible))
    return prefixes


def _score_prefixes(
    model: LanguageModel, buffer: Buffer, prefixes: list[_Prefix], *, progress: bool
) -> dict[_Prefix, _TokenScores]:
    """Return the scores of the last fragment of each prefix. The model's training mode is kept."""
    wanted = dict.fromkeys(prefixes)
    # One pass over a prefix also scores the shorter prefixes that it begins with.
    longest_first = sorted(wanted, key=len, reverse=True)
    scores: dict[_Prefix, _TokenScores] = {}
    was_training = model.training
    try:
        for prefix in with_progress(longest_first, "scoring with the model", progress, "span"):
            if prefix not in scores:
                scores |= _score_in_one_pass(model.eval(), buffer, prefix, wanted)
    finally:
        model.train(was_training)
    return scores


def _score_in_one_pass(
    model: LanguageModel, buffer: Buffer, prefix: _Prefix, wanted: Container[_Prefix]
) -> dict[_Prefix, _TokenScores]:
    """Run the model on `prefix`, and return scores for each `wanted` prefix that it begins with."""
    docs, starts, lengths = np.array(prefix).T
    tokens = buffer.gather(docs, starts, lengths)
    offsets = lengths_to_offsets(lengths)
    wanted_rows = [row for row in range(len(prefix)) if prefix[: row + 1] in wanted]

    # Logits are costly, so none are computed for the tokens before the first wanted fragment.
    first_scored = offsets[wanted_rows[0]]
    losses = np.zeros(len(tokens))
    losses[first_scored:] = compute_token_losses(model, tokens, len(tokens) - first_scored)

    scores = {}
    for row in wanted_rows:
        stop = offsets[row + 1]
        is_copied = find_copied_tokens(tokens[:stop], prefix[row].length)
        scores[prefix[: row + 1]] = _TokenScores(losses[offsets[row] : stop], is_copied)
    return scores


def _arrange_by_document(
    prefixes: list[_Prefix],
    scores_by_prefix: Mapping[_Prefix, _TokenScores],
    documents: _ScoredDocuments,
) -> _TokenScores:
    """Return one view's scores with the documents' tokens end to end, so that all views line up."""
    token_count = documents.offsets[-1]
    losses = np.full(token_count, np.nan)
    is_copied = np.zeros(token_count, bool)
    for prefix in prefixes:
        fragment = prefix[-1]
        number = np.searchsorted(documents.docs, fragment.doc)
        first = documents.offsets[number] + fragment.start
        count = min(fragment.length, documents.lengths[number] - fragment.start)
        scores = scores_by_prefix[prefix]
        losses[first : first + count] = scores.losses[:count]
        is_copied[first : first + count] = scores.is_copied[:count]
    return _TokenScores(losses, is_copied)


class _Bootstrap:
    """Gives 95% intervals by resampling documents. Every estimate uses the same resamples."""

    def __init__(
        self, documents: _ScoredDocuments, is_counted: Array, rng: np.random.Generator
    ) -> None:
        """`is_counted` says for each scored token whether it takes part."""
        self._is_counted = is_counted
        self._document_starts = documents.offsets[:-1]
        self._token_counts = np.add.reduceat(is_counted.astype(np.int64), self._document_starts)
        count = len(documents.docs)
        #: How often each resample draws each document, as [resample, document].
        self._draws = rng.multinomial(count, np.full(count, 1 / count), _BOOTSTRAP_DRAWS)

    def estimate(self, saved: Array, is_included: Array) -> Estimate:
        """Return the nats `saved` on the included tokens, divided by the number of all counted tokens.

        Both arrays have an entry for each scored token. Because the divisor is always the same, the
        estimates for complementary sets of tokens add up to that for all.
        """
        included_savings = np.where(self._is_counted & is_included, saved, 0)
        sums = np.add.reduceat(included_savings, self._document_starts)
        resampled_means = self._draws @ sums / np.maximum(self._draws @ self._token_counts, 1)
        low, high = np.percentile(resampled_means, [2.5, 97.5])
        mean = sums.sum() / self._token_counts.sum()
        return {"mean": float(mean), "low": float(low), "high": float(high)}
