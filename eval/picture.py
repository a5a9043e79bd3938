"""Draw the README's picture: the first chunks of a random and of a related packing, by topic.

Only the documents of the commonest topics are packed, so that each has a colour.
"""

import argparse
import tempfile
from collections import Counter
from html import escape
from pathlib import Path

from common import make_corpus_parser, read_records

import defrag

COLOURS = ("#2563a8", "#e07b1a", "#2f9e62", "#a04fb8", "#d0a800", "#18a3b8", "#c2456b", "#7a5a3a")
CHUNKS_SHOWN = 14
PANEL_WIDTH = 400
ROW_HEIGHT = 15
LEGEND_Y = 50 + ROW_HEIGHT * CHUNKS_SHOWN


def main() -> None:
    args = parse_arguments()
    all_records = list(read_records(args.corpus))
    topic_counts = Counter(topic for record in all_records for topic in record[args.topic_field])
    commonest_topics = [topic for topic, _ in topic_counts.most_common(len(COLOURS))]
    colour_of_topic = dict(zip(commonest_topics, COLOURS, strict=False))

    records = []
    document_colours = []
    for record in all_records:
        coloured_topics = [topic for topic in record[args.topic_field] if topic in colour_of_topic]
        if coloured_topics:
            records.append(record)
            document_colours.append(colour_of_topic[coloured_topics[0]])

    shapes = []
    for strategy, left in (("random", 10), ("related", 40 + PANEL_WIDTH)):
        with tempfile.TemporaryDirectory() as scratch:
            folder = defrag.pack(
                records,
                scratch,
                tokenizer=args.tokenizer,
                chunk_size=args.chunk_size,
                strategy=strategy,
            )
            shapes += draw_packing(folder, strategy, left, document_colours)
    shapes += draw_legend(colour_of_topic)
    write_svg(args.svg, shapes)
    print(f"wrote {args.svg}")


def parse_arguments() -> argparse.Namespace:
    parser = make_corpus_parser(__doc__)
    parser.add_argument("svg", type=Path, nargs="?", default=Path("build/packing.svg"))
    parser.add_argument("--topic-field", default="topics")
    return parser.parse_args()


def draw_packing(
    folder: defrag.PackedFolder, strategy: str, left: int, document_colours: list[str]
) -> list[str]:
    """Return the SVG elements of one panel: a caption, and a row of fragments for each chunk."""
    figures = folder.report()["packed"]
    caption = f"{strategy}: {figures['documents_cut']:,} documents cut, {figures['fill']:.1%} full"
    shapes = [f'<text x="{left}" y="20" font-weight="bold">{caption}</text>']
    scale = PANEL_WIDTH / folder.chunk_size
    for chunk_number in range(min(CHUNKS_SHOWN, len(folder))):
        top = 30 + ROW_HEIGHT * chunk_number
        for span in folder.trace(chunk=chunk_number):
            colour = document_colours[span["doc"]]
            extent = f'x="{left + span["offset"] * scale:.1f}" width="{span["length"] * scale:.1f}"'
            shapes.append(f'<rect {extent} y="{top}" height="12" fill="{colour}" stroke="#fff"/>')
            if span["length"] < span["doc_length"]:
                # A black underline marks a piece of a document that was cut.
                shapes.append(f'<rect {extent} y="{top + 9}" height="3"/>')
    return shapes


def draw_legend(colour_of_topic: dict[str, str]) -> list[str]:
    """Return the SVG elements of one line that names the colours."""
    shapes = []
    left = 10
    for label, colour in [*colour_of_topic.items(), ("cut", "#000")]:
        shapes.append(
            f'<text x="{left}" y="{LEGEND_Y}" font-size="11">'
            f'<tspan fill="{colour}">■</tspan> {escape(str(label))}</text>'
        )
        left += 22 + 6.2 * len(str(label))
    return shapes


def write_svg(path: Path, shapes: list[str]) -> None:
    """Write the shapes on a white background."""
    size = f'width="{2 * PANEL_WIDTH + 50}" height="{LEGEND_Y + 10}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
        f'<rect {size} fill="#fff"/>',
        *shapes,
        "</svg>\n",
    ]
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(lines), "utf-8")


if __name__ == "__main__":
    main()
