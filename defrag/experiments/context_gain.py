"""A pretrained model's loss on the same tokens under several packings.

Each attention span is run alone, which is what an isolating model computes for it in a chunk.
Spans that several packings have in common are run once.
"""

from collections.abc import Container, Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from defrag.batches.layout import span_openers
from defrag.documents.buffer import Buffer
from defrag.experiments.results import ContextGain, Estimate, Gain
from defrag.options import Settings
from defrag.support.arrays import Array, offsets_of, random_stream
from defrag.support.errors import DefragError, first_line, require, with_progress
from defrag.tokenize.tokenizer import Tokenizer

ALONE = "each document alone"
COPIED_NGRAM = 4
_SCORED_CHUNKS = 4  # of a long document, so that one book cannot take all the time
_RESAMPLES = 2000

Views = Mapping[tuple[str, str], Array]  # the plan for each packing and attention
# The spans that a fragment sees, itself last, each as (doc, start, length).
_InView = tuple[tuple[int, int, int], ...]


def load_model(model: Any, tokenizer: Tokenizer, chunk_size: int) -> Any:
    torch, transformers = require("torch", "torch"), require("transformers", "torch")
    name = getattr(model, "name_or_path", "") if isinstance(model, torch.nn.Module) else str(model)
    if not isinstance(model, torch.nn.Module):
        try:
            own = transformers.AutoTokenizer.from_pretrained(name).get_vocab()
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        except (OSError, ValueError) as error:
            raise DefragError(f"model {name!r} cannot be loaded: {first_line(error)}") from error
        if any(own.get(token) != number for token, number in tokenizer.vocabulary.ids.items()):
            problem = f"has another vocabulary than {tokenizer.name}"
            raise DefragError(f"model {name} {problem}: use --tokenizer {name}")
        model = model.to("cuda" if torch.cuda.is_available() else "cpu")
    if tokenizer.vocab_size > len(model.get_input_embeddings().weight):
        raise DefragError(f"model {name} has a smaller vocabulary than {tokenizer.name}")
    if chunk_size > (longest := getattr(model.config, "max_position_embeddings", chunk_size)):
        raise DefragError(f"model {name} takes at most {longest} tokens: lower --chunk-size")
    return model


def context_gain(
    model: Any, buffer: Buffer, views: Views, settings: Settings, count: int, progress: bool
) -> ContextGain:
    """("random", "chunk") and ALONE must be among the `views`."""
    rng = random_stream(settings.options["seed"], "context gain")
    docs = np.sort(rng.permutation(len(buffer))[:count])
    scored = np.minimum(buffer.lengths[docs], _SCORED_CHUNKS * settings.chunk_size)
    offsets = offsets_of(scored)
    contexts = {view: _contexts(plan, view[1], docs, scored) for view, plan in views.items()}
    distinct = dict.fromkeys(context for found in contexts.values() for context in found)
    results: dict[_InView, list[Array]] = {}
    was_training = model.training
    try:
        longest_first = sorted(distinct, key=len, reverse=True)
        for context in with_progress(longest_first, "context gain", progress, "span"):
            if context not in results:
                results |= _scored(model.eval(), buffer, context, distinct)
    finally:
        model.train(was_training)

    losses, copied = {}, {}
    for view, found in contexts.items():
        losses[view], copied[view] = np.full(offsets[-1], np.nan), np.zeros(offsets[-1], bool)
        for context in found:
            doc, start, length = context[-1]
            place = np.searchsorted(docs, doc)
            kept = min(length, scored[place] - start)
            at = slice(offsets[place] + start, offsets[place] + start + kept)
            losses[view][at], copied[view][at] = (values[:kept] for values in results[context])
    # A token counts only if every packing predicts it, which leaves out the first of any span.
    paired = np.all([np.isfinite(loss) for loss in losses.values()], axis=0)
    if not paired.any():
        raise DefragError("the sampled documents are too short to score")
    counts = np.add.reduceat(paired.astype(np.int64), offsets[:-1])
    draws = rng.multinomial(len(docs), np.full(len(docs), 1 / len(docs)), _RESAMPLES)

    def estimate(saved: Array, among: Array) -> Estimate:
        """Nats saved on the tokens `among`, for each paired token, with a 95% interval by document."""
        sums = np.add.reduceat(np.where(paired & among, saved, 0), offsets[:-1])
        low, high = np.percentile(draws @ sums / np.maximum(draws @ counts, 1), [2.5, 97.5])
        return {"mean": float(sums.sum() / counts.sum()), "low": float(low), "high": float(high)}

    rows: list[Gain] = []
    for view, loss in losses.items():
        over_random, over_alone = losses["random", "chunk"] - loss, losses[ALONE, "document"] - loss
        row: Gain = {
            "name": view[0],
            "attention": view[1],
            "loss": float(loss[paired].mean()),
            "over_random": estimate(over_random, paired),
            "over_alone": estimate(over_alone, paired),
            "over_alone_copied": estimate(over_alone, copied[view]),
            "over_alone_not_copied": estimate(over_alone, ~copied[view]),
        }
        rows.append(row)
    name = getattr(model, "name_or_path", "") or type(model).__name__
    return {"model": name, "documents": len(docs), "tokens": int(paired.sum()), "rows": rows}


def _scored(
    model: Any, buffer: Buffer, span: _InView, wanted: Container[_InView]
) -> dict[_InView, list[Array]]:
    """The losses and the copied tokens of each wanted fragment of this span, in one pass."""
    tokens, edges = buffer.gather(*np.array(span).T), offsets_of([own[2] for own in span])
    rows = [row for row in range(len(span)) if span[: row + 1] in wanted]
    losses = np.r_[
        np.zeros(edges[rows[0]]), token_losses(model, tokens, edges[-1] - edges[rows[0]])
    ]
    return {
        span[: row + 1]: [
            losses[edges[row] : edges[row + 1]],
            copied_ngrams(tokens[: edges[row + 1]], span[row][2]),
        ]
        for row in rows
    }


def _contexts(plan: Array, attention: str, docs: Array, scored: Array) -> list[_InView]:
    opens = span_openers(plan["chunk"], plan["group"], attention)
    first = np.maximum.accumulate(np.where(opens, np.arange(len(plan)), 0))
    (rows,) = np.nonzero(np.isin(plan["doc"], docs))
    rows = rows[plan["start"][rows] < scored[np.searchsorted(docs, plan["doc"][rows])]]
    return [tuple(plan[["doc", "start", "length"]][first[row] : row + 1].tolist()) for row in rows]


def token_losses(model: Any, tokens: Array, length: int) -> Array:
    """Of the last `length` tokens. The very first has none."""
    import torch

    tokens = tokens.astype(np.int64)
    ids, predicted = torch.from_numpy(tokens).to(model.device), int(min(length, len(tokens) - 1))
    losses = np.full(length, np.nan)
    if predicted:
        with torch.no_grad():
            output = model(input_ids=ids[None, :-1], use_cache=False, logits_to_keep=predicted)
            logits = output.logits[0, -predicted:].float()
            loss = torch.nn.functional.cross_entropy(logits, ids[-predicted:], reduction="none")
        losses[-predicted:] = loss.cpu().numpy()
    return losses


def copied_ngrams(tokens: Array, length: int) -> Array:
    """Whether each of the last `length` tokens ends an n-gram of those before them."""
    copied = np.zeros(length, bool)
    if min(length, len(tokens) - length) >= COPIED_NGRAM:
        parts = (sliding_window_view(part, COPIED_NGRAM) for part in np.split(tokens, [-length]))
        before, own = (map(tuple, part.tolist()) for part in parts)
        known = set(before)
        copied[COPIED_NGRAM - 1 :] = [ngram in known for ngram in own]
    return copied
