"""The `related` strategy, which makes chunks that are related, whole and full.

The planner has already called `retrieve`, so the strategy starts from each fragment's neighbours.
`assign_to_chunks` puts the fragments into a given number of chunks, without cutting any:

1. Merge fragments along the strongest edges, while the result fits in a chunk.
2. Spread those clusters evenly over the chunks, some of which then overflow.
3. Run simulated annealing, which raises the relatedness and squeezes the overflow out.
4. Repack by best-fit decreasing whatever still overflows. This is rare, and always succeeds.

Each chunk is then ordered so that related fragments are adjacent, and the planner marks the groups.
Under --exact, exact.py also closes the gaps that the chunks have left.

Under --keep-together, the fragments of a set are first joined into bundles, which are assigned as
fragments otherwise are. A set that fits in a chunk is one bundle. A larger set is split into as few
bundles as can hold it. Under --max-group, small groups are formed first, and then packed by size.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from defrag.plan.annealing import (
    AnnealingProblem,
    AnnealingSchedule,
    anneal,
    build_problem,
    make_initial_assignment,
)
from defrag.plan.best_fit import (
    Slots,
    assign_by_key,
    best_fit_within_slots,
    make_slots,
    measure_fullness,
    repack_overfull,
    repack_within_slots,
    select_slots,
    sum_slots,
    tight_fit,
)
from defrag.plan.exact import cut_to_fill, exchange_to_fill
from defrag.plan.groups import order_by_relatedness
from defrag.plan.retrieval import Graph, Neighbours, build_undirected_graph
from defrag.plan.spans import (
    Assignment,
    PlanningTask,
    RetrievalRequest,
    Strategy,
    join_plans,
    lay_out,
)
from defrag.support.arrays import Array, index_within_runs
from retrievers.combined import LINK_SCORE, to_link_strengths

# How much work is done. In crowded chunks, each neighbour and each sweep buys relatedness with time.
_NEIGHBOURS = 20
_SWEEPS = 10
# Chunks with fewer fragments than this get more neighbours and more sweeps.
_CROWDED_CHUNK_FRAGMENTS = 6
# For fragments shorter than this, the work follows the number of tokens and not that of fragments.
_TINY_FRAGMENT_TOKENS = 64

# The weights of the edges.
# Each edge that a fragment keeps costs time in every sweep, and lighter ones add little.
_EDGES_PER_FRAGMENT = 12
_SIZE_POWER = 0.35  # 0 would count related documents, and 1 would serve only the long ones
_HUB_POWER = 0.375  # more favours pairs that have only each other over those of higher score
_HUB_NEIGHBOURS = 8  # the best neighbours, whose mean score says how much of a hub a fragment is
# The weight of a neighbour below the calibrated threshold, which only attention over the whole
# chunk can see. Less gives groups more room, and chunks less of a common subject.
_UNRELATED_WEIGHT = 0.25
# The weights of the weakest link and the strongest. One link has to outweigh all the neighbours
# that are left behind for it.
_LINK_WEIGHTS = (4.0, 24.0)
# In a later pass, this multiplies the weight of a pair that a first pass would bring together. Less
# makes fewer pairs of the first pass recur, and gives less related context.
_USUAL_PAIR_FACTOR = 0.4

# The annealing schedule.
_TEMPERATURES = (0.085, 0.03)  # first and last; hotter explores more, and needs more sweeps
# The first and last penalty for overflowing by a fragment of mean size. Less lets more related
# fragments in, and leaves more overflow to settle.
_PENALTIES = (3.0, 10.0)
# Overflow gets this many more sweeps to clear, before best fit takes over.
_SETTLING_SWEEPS = 40
_PENALTY_GROWTH = 1.2  # each settling sweep multiplies the penalty by this
_FORBIDDING_PENALTY = 1e7  # for each token of overflow; no gain in relatedness can pay for it
_BELOW_BEST_FIT = 0.9  # annealing can need fewer chunks than best fit, but not far fewer

# Keep-together sets.
# Consecutive documents get this score, so that a set is split along its order if nothing else decides.
_NEXT_IN_ORDER_SCORE = 0.02
# Where gaps cannot be filled, all but the last bundle of a set should be this full.
_TIGHT_FILL = 0.995
# Among many fragments, one pair above the threshold proves little. So a bundle's threshold is this
# many times that of its fragments.
_BUNDLE_THRESHOLD_FACTOR = 2


class WorkBudget(NamedTuple):
    """How much work is done. It is counted, not timed, so that a plan can be repeated."""

    neighbours: int
    sweeps: int
    #: Whether annealing may spend more sweeps on making room when chunks still overflow.
    thorough: bool


@dataclass(frozen=True)
class PackingItems:
    """The items that are put into chunks: fragments, or bundles of them that stay together."""

    #: Each item's length in tokens.
    sizes: Array
    neighbours: Neighbours
    #: Each item's cluster of near-duplicates, or -1.
    duplicate_clusters: Array
    #: The tokens that a chunk holds.
    capacity: int
    budget: WorkBudget
    rng: np.random.Generator
    #: The limit on fragments in a chunk, under --max-spans.
    slots: Slots | None = None
    #: Whether the items have been packed before, and should now get other neighbours.
    is_later_pass: bool = False

    def select(self, rows: Array) -> "PackingItems":
        """Return these items alone, renumbered from 0. `rows` must ascend."""
        return replace(
            self,
            sizes=self.sizes[rows],
            neighbours=self.neighbours.select(rows),
            duplicate_clusters=self.duplicate_clusters[rows],
            slots=select_slots(self.slots, rows),
        )

    def fit_in(self, chunk_of: Array) -> bool:
        """Return whether no chunk overflows when item i is put into chunk `chunk_of[i]`."""
        return bool(measure_fullness(chunk_of, self.sizes, self.capacity, self.slots).max() <= 1)


def _request_retrieval(task: PlanningTask) -> RetrievalRequest:
    """Ask for the neighbours of every piece that does not fill a chunk by itself."""
    short = task.split_documents().short
    if len(short) == 0:
        return RetrievalRequest(short)
    budget = choose_budget(short["length"], task.chunk_size, task.options["effort"])
    return RetrievalRequest(short, budget.neighbours)


def _assign_related(task: PlanningTask) -> Assignment:
    """Put each short piece into a chunk with its neighbours, and order each chunk's pieces."""
    full, short = task.split_documents()
    if len(short) == 0:
        return Assignment(full)

    retrieval = task.retrieval
    assert retrieval is not None
    items = PackingItems(
        sizes=task.measure(short),
        neighbours=retrieval.neighbours,
        duplicate_clusters=retrieval.duplicate_clusters,
        capacity=task.chunk_size,
        budget=choose_budget(short["length"], task.chunk_size, task.options["effort"]),
        rng=task.rng,
        slots=make_slots(len(short), task.max_spans),
        is_later_pass=task.is_later_pass,
    )
    # The short pieces may use this many chunks, and still meet the fill target.
    tokens_per_chunk = task.options["fill"] * task.chunk_size
    tokens = task.buffer.lengths.sum()
    if task.frames is not None:
        tokens += task.frames.estimate_added(task.buffer.lengths, task.chunk_size).sum()
    allowed_chunks = int(tokens / tokens_per_chunk) - len(full)

    bundle_of = None
    item_of = np.arange(len(short))
    if task.constraints.sets is not None:
        # A bundle needs the header and the EOS of its part only once.
        part_sizes = np.zeros(len(short), np.int64)
        if task.frames is not None:
            part_sizes = task.frames.part_sizes[short["doc"]]
        items = replace(items, sizes=items.sizes - part_sizes)
        bundle_of = _bundle_sets(task, short["doc"], items, part_sizes, allowed_chunks)
        items = _merge_bundles(items, bundle_of, has_links=task.constraints.links is not None)
        items.sizes[bundle_of] += part_sizes  # An index that repeats is added to only once.
        item_of = bundle_of

    item_keys = None
    if task.keys is not None:
        item_keys = np.zeros(len(items.sizes), np.int64)
        item_keys[item_of] = task.keys[short["doc"]]
    if task.options["max_group"]:
        chunk_of, item_graph = _assign_small_groups(
            items, item_keys, allowed_chunks, task.options["max_group"]
        )
    else:
        chunk_of = _assign_items(items, item_keys, allowed_chunks)
        item_graph = items.neighbours.build_graph()

    if task.options["exact"]:  # It allows no sets, so the items are the short pieces.
        chunk_of = exchange_to_fill(task, short, chunk_of, item_graph)
    short["chunk"] = chunk_of[item_of]
    plan = lay_out(short[order_by_relatedness(task, chunk_of, item_graph, item_of)])
    if task.options["exact"]:
        plan = cut_to_fill(task, plan)

    node_graph = item_graph
    if bundle_of is not None:
        node_graph = _build_fragment_graph(retrieval.neighbours, items.neighbours, bundle_of)
    return Assignment(join_plans([full, plan]), node_graph, bundle_of)


RELATED = Strategy(
    "related",
    _assign_related,
    _request_retrieval,
    aims_at_fill=True,
    keeps_sets=True,
    bounds_spans=True,
)


# Assigning items to chunks.


def choose_budget(sizes: Array, capacity: int, effort: float) -> WorkBudget:
    """Choose the numbers of neighbours and of annealing sweeps from the fragments' mean size.

    Chunks of few fragments get more of both, because most neighbours and most swaps do not fit in
    them. Tiny fragments get less.
    """
    mean_size = float(sizes.mean())
    boost = float(np.clip(_CROWDED_CHUNK_FRAGMENTS * mean_size / capacity, 1, 2))
    tiny_discount = min(1, mean_size / _TINY_FRAGMENT_TOKENS)
    return WorkBudget(
        neighbours=int(np.clip(mean_size / 2, 4, _NEIGHBOURS * boost)),
        sweeps=max(2, round(_SWEEPS * effort * boost**1.5 * tiny_discount)),
        thorough=mean_size >= _TINY_FRAGMENT_TOKENS,
    )


def assign_to_chunks(
    items: PackingItems, allowed_chunks: int | None = None, *, try_tight_fit: bool = False
) -> Array:
    """Return each item's chunk, such that no chunk overflows and related items share chunks.

    It uses `allowed_chunks` chunks, or failing that as many as best-fit decreasing needs. By default
    it allows the fewest that could hold the tokens. With `try_tight_fit`, a slower search than best
    fit gets a turn before more chunks than allowed are used.
    """
    sizes = items.sizes.astype(np.int32)
    capacity = items.capacity
    if np.sort(sizes)[:2].sum() > capacity:  # no two items fit together
        return np.arange(len(sizes))
    if allowed_chunks is None:
        allowed_chunks = -(-int(sizes.sum()) // capacity)  # rounded up

    pair_factors = None
    if items.is_later_pass:
        usual_chunk_of = assign_to_chunks(replace(items, is_later_pass=False), allowed_chunks)
        pair_factors = _vary_for_later_pass(items, usual_chunk_of)
    partners, weights = _weigh_edges(replace(items, sizes=sizes), pair_factors)
    graph = build_undirected_graph(partners, weights)
    problem = build_problem(sizes, capacity, items.duplicate_clusters, graph, items.slots)
    schedule = _make_schedule(items.budget, float(sizes.mean()))
    by_best_fit = best_fit_within_slots(sizes, capacity, items.slots)

    for chunks in _list_chunk_counts(items, allowed_chunks, int(by_best_fit.max()) + 1):
        if try_tight_fit and chunks > allowed_chunks:
            tight = tight_fit(sizes, capacity, chunks - 1, items.rng)
            if tight is not None and items.fit_in(tight):
                return _improve(items, problem, schedule, tight, int(tight.max()) + 1)
        chunk_of = make_initial_assignment(sizes, partners, weights, capacity, items.slots, chunks)
        anneal(problem, chunk_of, chunks, schedule, _draw_seed(items.rng))
        if items.fit_in(chunk_of):
            return chunk_of

    # The last attempt still overflows, although it had as many chunks as best fit needs.
    if items.slots is None:
        chunk_of = repack_overfull(chunk_of, sizes, capacity, chunks)
    else:
        chunk_of = repack_within_slots(chunk_of, sizes, capacity, items.slots, chunks)
        if chunk_of.max() >= chunks:
            chunk_of = by_best_fit
    return _improve(items, problem, schedule, chunk_of, chunks)


def _vary_for_later_pass(items: PackingItems, usual_places: Array) -> Array:
    """Return a factor for each pair of neighbours, which steers a later pass away from the others.

    Random halves set the later passes apart from each other. To set them apart from the first one,
    the caller packs the items once as usual, which repeats most of its pairs, and passes each item's
    chunk or group. So a pass needs no record of any other, and all can be planned at the same time.
    """
    usually_meet = usual_places[:, None] == usual_places[items.neighbours.ids]
    factors = items.neighbours.favour_random_halves(items.rng)
    factors[usually_meet] *= _USUAL_PAIR_FACTOR
    return factors


def _assign_items(items: PackingItems, keys: Array | None, allowed_chunks: int) -> Array:
    """Return each item's chunk. If there are `keys`, only items with equal ones share a chunk."""
    if keys is None:
        return assign_to_chunks(items, allowed_chunks)
    return _assign_keys_apart(items, keys)


def _assign_keys_apart(items: PackingItems, keys: Array, *, try_tight_fit: bool = False) -> Array:
    """Return each item's chunk, such that items with different keys never share a chunk."""

    def assign_one_key(rows: Array) -> Array:
        return assign_to_chunks(items.select(rows), try_tight_fit=try_tight_fit)

    return assign_by_key(keys, items.sizes, items.capacity, items.slots, assign_one_key)


def _weigh_edges(items: PackingItems, pair_factors: Array | None) -> tuple[Array, Array]:
    """Return each item's best partners (-1 for none), and what each pair gains by sharing a chunk.

    The gain is the pair's score, raised for long items and for links, and lowered for a hub, which
    is an item that resembles many. Near-duplicates gain nothing, nor do pairs too long for a chunk.
    A later pass multiplies the gains by its `pair_factors`. They are scaled so that an item's best
    one is 1 on average.
    """
    sizes = items.sizes
    neighbours = items.neighbours
    ids = neighbours.ids
    scores = neighbours.scores
    if neighbours.calibrated:  # under a fixed threshold, unrelated pairs keep their full weight
        scores = np.where(neighbours.is_related(), scores, scores * np.float32(_UNRELATED_WEIGHT))
    scores = np.where(_are_near_duplicates(items.duplicate_clusters, ids), 0, scores)

    hubness = scores[:, :_HUB_NEIGHBOURS].mean(axis=1, dtype=np.float64) + 1e-3
    # Powers differ in their last bit between processors; rounding float64 to float32 hides that.
    importance = (sizes**_SIZE_POWER / hubness**_HUB_POWER).astype(np.float32)
    weights = scores * importance[:, None] * importance[ids]
    weights[sizes[:, None] + sizes[ids] > items.capacity] = 0
    links = neighbours.links
    if links.any():
        weights *= np.where(links > 0, np.interp(links, (0, 1), _LINK_WEIGHTS), 1)
    if pair_factors is not None:
        weights *= pair_factors

    heaviest = np.argsort(-weights, axis=1, kind="stable")[:, :_EDGES_PER_FRAGMENT]
    weights = np.take_along_axis(weights, heaviest, 1)
    partners = np.where(weights > 0, np.take_along_axis(ids, heaviest, 1), -1).astype(np.int32)
    weights /= max(weights[:, 0].mean(), 1e-12)
    return partners, weights


def _are_near_duplicates(duplicate_clusters: Array, ids: Array) -> Array:
    """Return a mask of the neighbours `ids[i, j]` that are in item i's duplicate cluster."""
    item_clusters = duplicate_clusters[:, None]
    return np.asarray((item_clusters >= 0) & (item_clusters == duplicate_clusters[ids]))


def _list_chunk_counts(items: PackingItems, allowed_chunks: int, best_fit_chunks: int) -> list[int]:
    """Return the numbers of chunks with which to try annealing. The last is known to be enough."""
    lower_bound = items.sizes.sum() / items.capacity
    if items.slots is not None:
        lower_bound = max(lower_bound, items.slots.taken.sum() / items.slots.per_chunk)
    fewest_worth_trying = max(lower_bound, best_fit_chunks * _BELOW_BEST_FIT)

    enough = min(max(allowed_chunks, best_fit_chunks), len(items.sizes))
    if fewest_worth_trying <= allowed_chunks < best_fit_chunks:
        return [allowed_chunks, enough]
    return [enough]


def _make_schedule(budget: WorkBudget, mean_size: float) -> AnnealingSchedule:
    """Return a schedule that first cools, and then settles what still overflows.

    Settling has temperature 0 and a growing penalty, and mostly visits only the overfull chunks.
    """
    cooling_temperatures = np.geomspace(*_TEMPERATURES, budget.sweeps)
    cooling_penalties = np.geomspace(*_PENALTIES, budget.sweeps)

    settling_sweeps = np.arange(_SETTLING_SWEEPS)
    settling_penalties = _PENALTIES[1] * _PENALTY_GROWTH**settling_sweeps
    # An occasional sweep over all chunks makes room for what the overfull ones must give up.
    settling_visits_all = (settling_sweeps % 16 == 8) & budget.thorough

    return AnnealingSchedule(
        temperatures=np.concatenate([cooling_temperatures, np.zeros(_SETTLING_SWEEPS)]),
        penalties=np.concatenate([cooling_penalties, settling_penalties]) / mean_size,
        visits_all=np.concatenate([np.ones(budget.sweeps, bool), settling_visits_all]),
    )


def _improve(
    items: PackingItems,
    problem: AnnealingProblem,
    schedule: AnnealingSchedule,
    chunk_of: Array,
    chunks: int,
) -> Array:
    """Anneal an assignment that fits, with overflow forbidden, to make it more related.

    Only the schedule's cooling sweeps are run. If the result overflows, `chunk_of` is returned.
    """
    improved = chunk_of.astype(np.uint32)
    strict_schedule = schedule._replace(penalties=np.full(items.budget.sweeps, _FORBIDDING_PENALTY))
    anneal(problem, improved, chunks, strict_schedule, _draw_seed(items.rng))
    return improved if items.fit_in(improved) else chunk_of


def _draw_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(1 << 62))


# --max-group


def _assign_small_groups(
    items: PackingItems, keys: Array | None, allowed_chunks: int, max_group: int
) -> tuple[Array, Graph]:
    """Return each item's chunk, and the graph of the related pairs that share a small group.

    The groups are put into chunks without regard to each other, so a chunk has several subjects.
    """
    from defrag.plan.small_groups import form_small_groups  # Most runs need not load this.

    items = replace(items, neighbours=items.neighbours.keep_pairs(items.neighbours.is_related()))
    if items.slots is not None:
        max_group = min(max_group, items.slots.per_chunk)

    def form_groups(pair_factors: Array | None) -> Array:
        partners, weights = _weigh_edges(items, pair_factors)
        return form_small_groups(
            partners, weights, items.sizes, items.duplicate_clusters, items.capacity, max_group
        )

    group_of = form_groups(None)
    if items.is_later_pass:
        group_of = form_groups(_vary_for_later_pass(items, group_of))

    _, first_members = np.unique(group_of, return_index=True)
    duplicate_clusters = np.full(len(first_members), -1, np.int32)
    np.maximum.at(duplicate_clusters, group_of, items.duplicate_clusters)
    no_pairs = np.zeros(items.neighbours.ids.shape, bool)
    groups = replace(
        items,
        sizes=np.bincount(group_of, items.sizes).astype(np.int64),
        neighbours=items.neighbours.keep_pairs(no_pairs).select(np.arange(len(first_members))),
        duplicate_clusters=duplicate_clusters,
        slots=sum_slots(items.slots, group_of),
        is_later_pass=False,
    )
    group_keys = None if keys is None else keys[first_members]
    chunk_of = _assign_items(groups, group_keys, allowed_chunks)[group_of]
    shares_group = group_of[:, None] == group_of[items.neighbours.ids]
    return chunk_of, items.neighbours.keep_pairs(shares_group).build_graph()


# --keep-together


def _bundle_sets(
    task: PlanningTask, docs: Array, fragments: PackingItems, part_sizes: Array, allowed_chunks: int
) -> Array:
    """Return each fragment's bundle: its whole set, or a part of the set that fits in a chunk.

    Fragment i belongs to document `docs[i]`. Large sets are split where the least relatedness is
    lost, unless that leaves gaps that nothing can fill. A bundle leaves `part_sizes[i]` tokens free
    for the header and the EOS of a repository format, which are the same for all its fragments.
    """
    assert task.constraints.sets is not None
    sets = task.constraints.sets[docs]
    sets = np.where(sets < 0, -1 - np.arange(len(docs)), sets)  # outside any set, it is alone
    must_agree = [task.get_keys(docs), sets]
    if task.frames is not None:
        must_agree.append(task.frames.header_numbers[docs])
    sets = np.unique(np.stack(must_agree, 1), axis=0, return_inverse=True)[1].ravel()

    # All sets are split at one capacity, so each fragment is scaled to its share of its own set's
    # room. Rounding up is safe, but would part a set that just fits, so such a set rounds down.
    room = fragments.capacity - part_sizes
    is_whole = np.bincount(sets, fragments.sizes)[sets] <= room
    sizes = (fragments.sizes * fragments.capacity + np.where(is_whole, 0, room - 1)) // room

    ranks = docs if task.constraints.ranks is None else task.constraints.ranks[docs]
    # A set outranks the rule that keeps near-duplicates apart.
    items = replace(
        fragments,
        sizes=sizes,
        neighbours=_add_next_in_order(fragments.neighbours, sets, ranks),
        duplicate_clusters=np.full(len(docs), -1, np.int32),
    )
    loose_bundles = _assign_keys_apart(items, sets, try_tight_fit=True)
    if task.keys is not None or _count_chunks_needed(items, loose_bundles) <= allowed_chunks + 1:
        return loose_bundles
    return _tighten_bundles(items, sets, loose_bundles, allowed_chunks)


def _tighten_bundles(
    items: PackingItems, sets: Array, loose_bundles: Array, allowed_chunks: int
) -> Array:
    """Return each item's bundle, with just enough sets split tightly to save the chunks needed."""

    def split_one_set(rows: Array) -> Array:
        return _split_tightly(items.select(rows), loose_bundles[rows])

    tight_bundles = assign_by_key(sets, items.sizes, items.capacity, items.slots, split_one_set)
    target_chunks = max(allowed_chunks, _count_chunks_needed(items, tight_bundles)) + 1
    for share in (0, 0.125, 0.25, 0.5, 0.75):
        is_tight = (sets * share) % 1 + share >= 1  # that share of the sets, evenly spread
        # The shift keeps the numbers of tight bundles apart from those of loose ones.
        bundle_of = np.where(is_tight, tight_bundles + len(sets), loose_bundles)
        bundle_of = np.unique(bundle_of, return_inverse=True)[1]
        if _count_chunks_needed(items, bundle_of) <= target_chunks:
            return bundle_of
    return tight_bundles


def _count_chunks_needed(items: PackingItems, bundle_of: Array) -> int:
    """Return how many chunks best-fit decreasing needs for these bundles of the items."""
    sizes = np.bincount(bundle_of, items.sizes)
    chunk_of = best_fit_within_slots(sizes, items.capacity, sum_slots(items.slots, bundle_of))
    return int(chunk_of.max()) + 1


def _split_tightly(items: PackingItems, loose_bundles: Array) -> Array:
    """Split one set into as many bundles as `loose_bundles` has, but with all except one full.

    A placeholder item takes up the free space, which thereby ends up in a single bundle. If that
    fails, `loose_bundles` is returned.
    """
    bundle_count = len(np.unique(loose_bundles))
    usable_tokens = ((bundle_count - 1) * _TIGHT_FILL + 1) * items.capacity
    free_space = int(usable_tokens - items.sizes.sum())
    free_space = min(free_space, items.capacity - int(items.sizes.min()))
    if free_space < 1:
        return loose_bundles

    bundle_of = assign_to_chunks(_add_placeholder(items, free_space), bundle_count)[:-1]
    if len(np.unique(bundle_of)) > bundle_count:
        return loose_bundles
    return bundle_of


def _add_placeholder(items: PackingItems, size: int) -> PackingItems:
    """Append an item of this size that has no neighbours and takes no slot."""
    one_more_row = ((0, 1), (0, 0))
    neighbours = items.neighbours._replace(
        ids=np.pad(items.neighbours.ids, one_more_row, constant_values=-1),
        scores=np.pad(items.neighbours.scores, one_more_row),
        links=np.pad(items.neighbours.links, one_more_row),
        thresholds=np.append(items.neighbours.thresholds, 1),
    )
    slots = items.slots
    if slots is not None:
        slots = slots._replace(taken=np.append(slots.taken, np.int32(0)))
    return replace(
        items,
        sizes=np.append(items.sizes, size),
        neighbours=neighbours,
        duplicate_clusters=np.append(items.duplicate_clusters, np.int32(-1)),
        slots=slots,
    )


def _add_next_in_order(neighbours: Neighbours, sets: Array, ranks: Array) -> Neighbours:
    """Give each fragment one more, weak neighbour: the next fragment by set and rank."""
    order = np.lexsort((ranks, sets))
    successors = np.full(len(sets), -1, np.int32)
    successors[order[:-1]] = order[1:]
    is_listed_already = (neighbours.ids == successors[:, None]).any(axis=1)
    successors[is_listed_already] = -1
    scores = np.where(successors >= 0, _NEXT_IN_ORDER_SCORE, 0).astype(np.float32)
    return neighbours._replace(
        ids=np.column_stack([neighbours.ids, successors]),
        scores=np.column_stack([neighbours.scores, scores]),
        links=np.column_stack([neighbours.links, np.zeros_like(scores)]),
    )


def _merge_bundles(fragments: PackingItems, bundle_of: Array, *, has_links: bool) -> PackingItems:
    """Return one item for each bundle, with its fragments' sizes and neighbours combined."""
    fragment_counts = np.bincount(bundle_of)
    sizes = np.bincount(bundle_of, fragments.sizes).astype(np.int64)
    ids, scores = _find_bundle_neighbours(fragments, bundle_of, len(sizes))

    links = np.zeros_like(scores)
    if has_links:
        # Many related pairs between two bundles say as much as a link, and attract as strongly.
        links = to_link_strengths(scores).clip(0, 1)

    calibrated = fragments.neighbours.calibrated
    thresholds = np.bincount(bundle_of, fragments.neighbours.thresholds) / fragment_counts
    if calibrated:
        highest = LINK_SCORE if has_links else 1
        raised = np.minimum(_BUNDLE_THRESHOLD_FACTOR * thresholds, highest)
        thresholds = np.where(fragment_counts > 1, raised, thresholds)

    # A bundle that is mostly near-duplicates, as a fork of a repository is, joins the duplicate
    # cluster of the longest of them.
    duplicated_sizes = np.where(fragments.duplicate_clusters >= 0, fragments.sizes, 0)
    longest = np.lexsort((duplicated_sizes, bundle_of))[np.cumsum(fragment_counts) - 1]
    duplicate_clusters = fragments.duplicate_clusters[longest]
    duplicate_clusters[2 * np.bincount(bundle_of, duplicated_sizes) < sizes] = -1

    return replace(
        fragments,
        sizes=sizes,
        neighbours=Neighbours(ids, scores, links, thresholds, calibrated),
        duplicate_clusters=duplicate_clusters,
        slots=sum_slots(fragments.slots, bundle_of),
    )


def _find_bundle_neighbours(
    fragments: PackingItems, bundle_of: Array, bundle_count: int
) -> tuple[Array, Array]:
    """Return the ids and scores of each bundle's best neighbouring bundles, of shape [bundles, k].

    Two bundles score the sum over their related pairs of fragments, or the score of their best
    pair if that is more. Pairs of near-duplicates do not count.
    """
    neighbours = fragments.neighbours
    crosses_bundles = (neighbours.ids >= 0) & (bundle_of[:, None] != bundle_of[neighbours.ids])
    is_duplicate = _are_near_duplicates(fragments.duplicate_clusters, neighbours.ids)
    rows, columns = np.nonzero(crosses_bundles & ~is_duplicate)

    # A pair of bundles (a, b) is encoded as the number a * bundle_count + b.
    edge_pairs = bundle_of[rows] * bundle_count + bundle_of[neighbours.ids[rows, columns]]
    pairs, pair_of_edge = np.unique(edge_pairs, return_inverse=True)
    edge_scores = neighbours.scores[rows, columns]
    related_scores = np.where(neighbours.is_related()[rows, columns], edge_scores, 0)
    pair_scores = np.bincount(pair_of_edge, related_scores, len(pairs))
    np.maximum.at(pair_scores, pair_of_edge, edge_scores)

    best_first = np.lexsort((-pair_scores, pairs // bundle_count))
    sources, targets = np.divmod(pairs[best_first], bundle_count)
    places = index_within_runs(sources)
    k = neighbours.ids.shape[1]
    is_kept = places < k

    ids = np.full((bundle_count, k), -1, np.int32)
    scores = np.zeros((bundle_count, k), np.float32)
    ids[sources[is_kept], places[is_kept]] = targets[is_kept]
    scores[sources[is_kept], places[is_kept]] = pair_scores[best_first][is_kept]
    return ids, scores


def _build_fragment_graph(
    fragment_neighbours: Neighbours, bundle_neighbours: Neighbours, bundle_of: Array
) -> Graph:
    """Return the graph of related fragments, without the edges between unrelated bundles."""
    # A pair of bundles (a, b) is encoded as the number a * bundle_count + b.
    bundle_count = len(bundle_neighbours.ids)
    rows, columns = np.nonzero(bundle_neighbours.is_related())
    related_pairs = rows * bundle_count + bundle_neighbours.ids[rows, columns]
    pairs_with_itself = np.arange(bundle_count) * (bundle_count + 1)
    related_pairs = np.concatenate([related_pairs, pairs_with_itself])

    sources = bundle_of[:, None]
    targets = bundle_of[fragment_neighbours.ids]
    is_kept = np.isin(sources * bundle_count + targets, related_pairs)
    is_kept |= np.isin(targets * bundle_count + sources, related_pairs)
    return fragment_neighbours.keep_pairs(is_kept).build_graph()
