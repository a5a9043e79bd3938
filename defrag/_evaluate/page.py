"""A comparison as one HTML file, with no scripts and nothing to fetch."""

import math
import re
from importlib import resources
from itertools import pairwise
from pathlib import Path

import numpy as np

from .._documents.buffer import OWN_ID, Buffer
from .._plan.plan import chunk_starts
from .._support.arrays import Array
from .._support.files import atomic
from .results import Comparison
from .wording import comparison_tables

_CHUNKS_SHOWN = 40
_TOKENS_SHOWN = 2048  # of each fragment
_TOKENS_PER_MAP = 200_000
_BARS = 20
_OBEYED = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def write_page(path: Path, result: Comparison, plans: dict[str, Array], buffer: Buffer) -> None:
    import jinja2

    size = result["chunk_size"]
    loads = {name: np.bincount(plan["chunk"], plan["length"]) for name, plan in plans.items()}
    fills = {name: tokens / size for name, tokens in loads.items()}
    counts = {name: np.bincount(plan["chunk"]) for name, plan in plans.items()}
    step = math.ceil(int(max(np.percentile(found, 99) for found in counts.values())) / _BARS)
    edges = np.arange(_BARS + 1) * step + 0.5
    text = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    page = jinja2.Template(text, autoescape=True, undefined=jinja2.StrictUndefined, finalize=_inert)
    rendered = page.render(
        result=result,
        tables=comparison_tables(result),
        histograms=[
            _histogram("Fill", fills, np.linspace(0.9, 1, _BARS + 1), "90% or less", "100%"),
            _histogram("Fragments per chunk", counts, edges, "1", f"{_BARS * step} or more"),
        ],
        scatter=_scatter(result),
        maps={name: _chunk_map(plans[name], buffer, size) for name in [result["winner"], *plans]},
    )
    with atomic(path) as file:
        file.write(rendered.encode(errors="backslashreplace"))


def _inert(value: object) -> object:
    """Control characters, and those that reverse the direction of text, are spelled out."""
    return _OBEYED.sub(lambda found: ascii(found[0])[1:-1], value) if type(value) is str else value


def _histogram(
    title: str, values: dict[str, Array], edges: Array, left: str, right: str
) -> dict[str, object]:
    shares = {
        name: (np.histogram(found.clip(edges[0], edges[-1]), edges)[0] / len(found)).tolist()
        for name, found in values.items()
    }
    top, random = max(map(max, shares.values())), shares.pop("random")
    return {"title": title, "random": random, "shares": shares, "top": top, "ends": (left, right)}


def _scatter(result: Comparison) -> dict[str, object]:
    """Points in a unit square: time on a logarithmic scale across, cache gain up.

    Labels stand beside it in the order of the points' heights, one a line, so that none overlap.
    """
    packings, mode = result["packings"], result["default_attention"]
    times = np.log10([max(p["seconds"], 1e-3) for p in packings])
    gains = np.array([p["attention"][mode]["cache_gain_over_alone"]["mean"] for p in packings])
    first, last = int(np.floor(times.min())), int(np.floor(times.max())) + 1
    low, height, powers = gains.min(), max(np.ptp(gains), 0.01), range(first, last + 1)
    across, up = (times - first) / (last - first), (gains - low) / height
    return {
        "points": [(packings[i]["name"], across[i], up[i]) for i in np.argsort(-up, kind="stable")],
        "across": [((power - first) / (last - first), f"{10.0**power:g} s") for power in powers],
        "up": [(share, f"{low + share * height:.3f}") for share in (0, 0.5, 1)],
    }


def _chunk_map(plan: Array, buffer: Buffer, chunk_size: int) -> list[list[dict[str, object]]]:
    """The first chunks in training order, which are a random sample of them all."""
    ids = buffer.metadata[OWN_ID]
    chunks, shown = [], 0
    for first, stop in pairwise(chunk_starts(plan)[: _CHUNKS_SHOWN + 1]):
        spans = plan[first:stop]
        lengths, sizes = spans["length"].clip(max=_TOKENS_SHOWN), np.bincount(spans["group"])
        texts = buffer.fragments(spans["doc"], spans["start"], lengths)
        boxes = [
            {
                "name": ids[span["doc"]] or f"document {buffer.docs[span['doc']]}",
                "width": 100 * int(span["length"]) / chunk_size,
                "grouped": sizes[span["group"]] > 1,
                "text": texts.text(i) + (" […]" if span["length"] > _TOKENS_SHOWN else ""),
                **{k: span[k].item() for k in ("start", "length", "doc_length", "group", "score")},
            }
            for i, span in enumerate(spans)
        ]
        chunks.append(boxes)
        if (shown := shown + int(lengths.sum())) > _TOKENS_PER_MAP:
            break
    return chunks
