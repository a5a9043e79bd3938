"""A trial's results as Markdown. Only held-out losses are compared: training losses are on other contexts."""

from collections.abc import Iterator

import numpy as np
from scipy import stats

from .arms import BY_DOCUMENT, RANDOM
from .data import CONTEXTS, Data

SHOWN = ("alone", *CONTEXTS[2:])
_RARE = 0.01  # an arm has hardly seen the positions beyond this share of its last training tokens
_MANY = 0.1  # of the scored tokens


def interval(sums: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    """The mean a token of sums[seed, document], and half its 95% interval over seeds and documents."""
    by_seed = sums.sum(1) / counts.sum()
    residuals = sums.mean(0) - by_seed.mean() * counts
    over_seeds = stats.t.ppf(0.975, len(sums) - 1) * stats.sem(by_seed)
    over_documents = stats.t.ppf(0.975, len(counts) - 1) * stats.sem(residuals) / counts.mean()
    return by_seed.mean(), float(np.hypot(over_seeds, over_documents))


def _losses(runs: list[dict]) -> dict[str, np.ndarray]:
    """By context, [seed, document]."""
    found = {name: np.array([run[name][:, 0] for run in runs]) for name in CONTEXTS}
    copied = np.array([run["relative"][:, 1] for run in runs])
    alone = min(found["nothing"], found["eos"], key=np.sum)
    return found | {"alone": alone, "copied": copied, "not copied": found["relative"] - copied}


def _is_unfamiliar(runs: list[dict], data: Data, context: str) -> bool:
    trained = np.cumsum(sum(run["positions"] for run in runs))
    last = np.searchsorted(trained, (1 - _RARE) * trained[-1])
    pairs = zip(data.contexts.get(context, data.contexts["nothing"]), data.held_out, strict=True)
    return np.concatenate([len(a) + np.arange(1, len(b)) > last for a, b in pairs]).mean() > _MANY


def tables(results: dict[str, list[dict]], data: Data) -> Iterator[str]:
    counts, runs = np.array([len(own) - 1 for own in data.held_out]), results[RANDOM]
    chunks = [int(run["chunks"]) for found in results.values() for run in found]
    losses = {name: _losses(found) for name, found in results.items()}
    relative = (
        "a document that it links to"
        if data.by_links
        else "its nearest BM25 neighbour, for want of links"
    )
    yield (
        f"{int(runs[0]['tokens']):,} training tokens in {min(chunks):,} to {max(chunks):,} chunks, "
        f"{len(runs)} seeds, {len(counts)} held-out "
        f"documents. A document's relative is {relative}.\n\n"
        "Held-out nats a token, and the standard deviation over seeds. † marks contexts that reach "
        "positions which the arm hardly saw.\n"
    )
    yield _head(
        "alone", "after its relative", "after a stranger", "after the relative among strangers"
    )
    for name, found in losses.items():
        by_seed = (found[context].sum(1) / counts.sum() for context in SHOWN)
        marks = (" †" * int(_is_unfamiliar(results[name], data, context)) for context in SHOWN)
        cells = (
            f"{m.mean():.3f} ({m.std(ddof=1):.3f}){mark}"
            for m, mark in zip(by_seed, marks, strict=True)
        )
        yield f"| `{name}` | {' | '.join(cells)} |"

    yield (
        "\nNats a token saved, with 95% intervals over seeds and documents. The last column compares "
        "contexts of one length, so positions play no part in it.\n"
    )
    yield _head(
        f"alone, over `{BY_DOCUMENT}`", f"after its relative, over `{RANDOM}`", "of that, on copied 4-grams",
        "on other tokens", "relative over stranger",
    )  # fmt: skip
    for name, found in losses.items():
        saved = [
            losses[BY_DOCUMENT]["alone"] - found["alone"],
            *(losses[RANDOM][key] - found[key] for key in ("relative", "copied", "not copied")),
            found["stranger"] - found["relative"],
        ]
        cells = ("{:+.3f} ± {:.3f}".format(*interval(s, counts)) if s.any() else "" for s in saved)
        yield f"| `{name}` | {' | '.join(cells)} |"


def _head(*columns: str) -> str:
    return f"| arm | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|"
