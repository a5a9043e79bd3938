"""What a comparison means, in a few sentences."""

from .results import Comparison, ContextGain, Packing

BASELINES = ("random", "best-fit")
_CLEAR_GAIN = 0.01  # bits a token; two random packings differ by a few thousandths


def verdict(result: Comparison) -> list[str]:
    lines = [_by_model(result["context_gain"])] if result["context_gain"] else []
    lines.append(_by_cache(result["packings"]))
    if result["sampled"]:
        lines.append(
            f"These are {result['documents']:,} of {result['records']:,} records. A sample understates "
            "relatedness, because most of each document's neighbours are not in it."
        )
    if not result["context_gain"]:
        lines.append("Cache gain also rewards repeated text; --model asks a real language model.")
    return [*lines, "This forecasts a benefit. It does not replace a training run."]


def _by_cache(packings: list[Packing]) -> str:
    rival = max((p for p in packings if p["name"] in BASELINES), key=lambda p: p["cache_gain"])
    best = max(packings, key=lambda p: p["cache_gain"])
    if best["cache_gain"] < rival["cache_gain"] + _CLEAR_GAIN:
        return f"By cache gain, nothing beats the baselines: {rival['name']} is as good as any."
    return (
        f"By cache gain, {best['name']} is best: it saves {best['cache_gain']:.3f} bits a token, where "
        f"{rival['name']} saves {rival['cache_gain']:.3f}. Its fill is {best['fill']:.1%}, with "
        f"{best['needless_cuts']:,} needless cuts."
    )


def _by_model(gain: ContextGain) -> str:
    ours = [row for row in gain["rows"] if row["name"] not in BASELINES]
    clear = [row for row in ours if row["over_alone"]["low"] > 0 and row["over_random"]["low"] > 0]
    if not clear:
        return (
            f"With {gain['model']}, nothing beats the baselines: no packing is clearly better than "
            "both random packing and each document alone."
        )
    best = min(clear, key=lambda row: row["loss"])
    saved = best["over_alone"]
    return (
        f"With {gain['model']}, {best['name']} with {best['attention']} attention is best: it saves "
        f"{saved['mean']:.3f} nats a token over each document alone (95% interval {saved['low']:.3f} "
        f"to {saved['high']:.3f}), {best['over_alone_copied']['mean']:.3f} of them on copied n-grams."
    )
