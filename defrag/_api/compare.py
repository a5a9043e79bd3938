"""`compare`: what strategies and retrievers would buy on a corpus."""

import os
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any, Unpack

from retrievers import Retriever

from .._documents.fields import TIE, Field
from .._evaluate.contenders import Yardstick, contenders_of, flags_of, timed_plan
from .._evaluate.context_gain import ALONE, context_gain, load_model
from .._evaluate.drawing import read_sample
from .._evaluate.page import write_page
from .._evaluate.results import Comparison
from .._evaluate.verdict import verdict
from .._options.options import ATTENTION, Attention, CompareOptions, StrategyName, StrPath
from .._options.settings import OPTIONS, Settings, described
from .._plan.packer import Packer
from .._plan.retrieval import check_embeddings
from .._read.inputs import Inputs, packed_inputs
from .._run.workers import worker_count
from .._serve.layout import default_attention
from .._support.errors import DefragError, checked, log, with_progress
from .._tokenize.load import TokenizerSource, load_tokenizer
from .._tokenize.tokenizing import Tokenizing
from .check_isolation import check_isolation


@described
def compare(
    inputs: Inputs,
    *,
    tokenizer: TokenizerSource | None = None,
    chunk_size: int,
    strategies: Sequence[StrategyName] = ("related",),
    retrievers: Sequence[str | Retriever] = ("bm25",),
    sample: int = 100_000,
    topic_field: str | None = None,
    link_field: str | None = None,
    model: Any = None,
    model_documents: int = 100,
    attention: Sequence[Attention] = ATTENTION,
    html: StrPath | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    progress: bool = True,
    **options: Unpack[CompareOptions],
) -> Comparison:
    """Run each of the `strategies` with each of the `retrievers`, beside random and best fit.

    Args:
        inputs, tokenizer, chunk_size, workers, progress: As for `pack`.
        sample: Most records to use.
        topic_field, link_field: Fields of topics and of linked ids, for topic and link mates.
            Each contender then also runs with the links, which is marked.
        model: A causal language model, or its name or path, for the context gain.
        model_documents, attention: How many documents it scores, and under which attention modes.
        html, overwrite: A page to write, and whether it may replace one.
    """
    for name in options.keys() & (OPTIONS.keys() - CompareOptions.__annotations__.keys()):
        why = "it tries several ways, and writes no folder"
        raise DefragError(f"compare has no option {name!r}: {why}")
    if html and os.path.exists(html) and not overwrite:
        raise DefragError(f"{html} exists; choose another name, or pass --overwrite")
    if html and not Path(html).parent.is_dir():
        raise DefragError(f"{Path(html).parent}: no such folder")
    base, threads = Settings.of(chunk_size, options), worker_count(workers)
    size = base.chunk_size
    most = checked("sample", sample, kind=int, low=1)
    scored = checked("model_documents", model_documents, kind=int, low=2)
    modes = [checked("attention", mode, kind=str, choices=ATTENTION) for mode in _listed(attention)]
    settings = contenders_of(base, _listed(strategies), _listed(retrievers), link_field)
    contenders = {name: Packer(own) for name, own in settings.items()}
    fields = [field for packer in contenders.values() for field in packer.fields]
    fields += [Field(TIE, name) for name in (topic_field, link_field) if name]
    loaded = load_tokenizer(tokenizer, base.options, packed_inputs(inputs))
    language_model = None
    if model is not None:
        language_model = load_model(model, loaded, size)
        check_isolation(language_model)
    for packer in contenders.values():
        packer.prepare()
    buffer, records = read_sample(inputs, Tokenizing(loaded, base, fields), most)
    check_embeddings(base.options, records)

    plans, seconds, gain = {}, {}, None
    notes = (note for packer in contenders.values() for note in packer.idle_fields(buffer))
    for note in dict.fromkeys(notes):
        log.warning("%s", note)
    for name in with_progress(contenders, "comparing", progress):
        plans[name], seconds[name] = timed_plan(contenders[name], buffer, threads)
    yardstick = Yardstick(buffer, size, plans["random"], topic_field, link_field)
    default = default_attention(buffer.targets is not None)
    if language_model is not None:
        views = {("random", "chunk"): plans["random"], (ALONE, "document"): yardstick.alone}
        for name, mode in product(plans, [*modes, default]):  # the verdict needs the default
            if mode != "group" or contenders[name].strategy.retrieves:  # else it is "document"
                views[name, mode] = plans[name]
        gain = context_gain(language_model, buffer, views, base, scored, progress)
    result: Comparison = {
        "verdict": [],
        "default_attention": default,
        "winner": "",
        "tokenizer": loaded.name,
        "chunk_size": size,
        "records": records,
        "documents": len(buffer),
        "tokens": int(buffer.lengths.sum()),
        "sampled": records > most,
        "packings": [yardstick.measure(n, contenders[n], plans[n], seconds[n]) for n in plans],
        "context_gain": gain,
    }
    result["winner"], lines = verdict(result)
    result["verdict"] = [*lines, f"Pack with: {flags_of(settings[result['winner']], loaded.name)}"]
    if html:
        write_page(Path(html), result, plans, buffer)
    return result


def _listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, list | tuple) else [values]
