"""How related packing and best fit fare at several chunk sizes."""

from common import compare_parser, print_packings

import defrag

parser = compare_parser(__doc__)
parser.add_argument("--sizes", type=int, nargs="+", default=[1024, 2048, 8192, 32_768])
options = vars(parser.parse_args())

corpus, sizes = options.pop("corpus"), options.pop("sizes")
results = (defrag.compare(corpus, **options | {"chunk_size": size}) for size in sizes)
rows = ((f"{r['chunk_size']}, {p['name']}", p) for r in results for p in r["packings"][1:])
print_packings("chunk size, packing", rows)
