"""How much of what random buffers lose against one buffer does routing by similarity win back?"""

from common import compare_parser, print_packings, related

import defrag

parser = compare_parser(__doc__)
parser.add_argument("--buffers", type=int, default=16)
options = vars(parser.parse_args())

corpus, buffers = options.pop("corpus"), options.pop("buffers")
whole = defrag.compare(corpus, **options)
rows = {"one buffer": related(whole)}
for routing in ("similar", "random"):
    size = -(-whole["documents"] // buffers)
    rows[routing] = related(defrag.compare(corpus, buffer_size=size, routing=routing, **options))
print_packings("routing", rows.items())
one, similar, random = (row["attention"]["chunk"]["cache_gain"]["mean"] for row in rows.values())
print(f"routing wins back {(similar - random) / (one - random):.0%}")
