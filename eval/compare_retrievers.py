"""Compare retrievers, and the published strategies, on one corpus."""

from common import compare_parser, print_packings

import defrag

parser = compare_parser(__doc__)
parser.add_argument("--retrievers", nargs="+", default=["bm25", "dense", "hybrid"])
parser.add_argument("--strategies", nargs="+", default=["related"])
options = vars(parser.parse_args())

result = defrag.compare(options.pop("corpus"), **options)
print_packings("packing", ((row["name"], row) for row in result["packings"]))
