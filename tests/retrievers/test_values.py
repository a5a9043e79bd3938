"""A field's value is the same, whichever format it was saved in."""

import datetime
import json

import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from retrievers import values

# Each row lists the ways in which one value gets saved.
SPELLINGS = [
    [5, 5.0, "5", "5.0", np.int64(5), np.float32(5), b"5"],
    [-5, -5.0, "-5", "-5.0"],
    [5.5, "5.5", np.float64(5.5)],
    ["05"],
    [1, "1"],
    [True, "True", "TRUE", "true", np.True_],
    [False, "False", "false"],
    [[1, 2], "[1, 2]", "[1,2]", "[1 2]", np.array([1, 2])],
    [["a", "b"], '["a", "b"]', "['a', 'b']", "['a' 'b']"],
    [{"a": 1, "b": 2}, {"b": 2, "a": 1}],
    [datetime.date(2020, 1, 2), "2020-01-02"],
    ["[draft] a title"],
]
MISSING = [None, "", [], "[]", float("nan")]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


def test_only_spellings_of_the_same_value_compare_equal():
    numbers = values.factorize([value for row in SPELLINGS for value in row]).tolist()
    assert numbers == [n + 1 for n, row in enumerate(SPELLINGS) for _ in row]
    assert values.factorize(MISSING).tolist() == [-1] * len(MISSING)


@pytest.mark.parametrize("row", [*SPELLINGS, MISSING], ids=lambda row: repr(row[0]))
def test_storing_a_value_keeps_its_key(row):
    restored = values.decode_values(map(values.encode_value, row))
    assert set(map(values.canonicalize, restored)) == {values.canonicalize(row[0])}


@given(st.lists(JSON, max_size=4))
def test_json_values_come_back_as_they_were(found):
    assert json.dumps(values.decode_values(map(values.encode_value, found))) == json.dumps(found)


def test_nan_is_decoded_as_none_and_infinity_as_itself():
    stored = [None, *map(values.encode_value, [float("nan"), np.inf, -np.inf])]
    assert values.decode_values(stored) == [None, None, np.inf, -np.inf]


def test_a_hash_is_the_xxh3_of_the_canonical_key():
    found = values.hash_keys([values.canonicalize(value) for value in (5.0, "é", None)]).tolist()
    assert found == [xxhash.xxh3_64_intdigest(b"5"), xxhash.xxh3_64_intdigest("é".encode()), 0]


def test_values_rank_as_numbers_then_texts_then_lists_then_missing():
    ordered = [
        "-inf", -3, "2", 9.5, "10", "1e2", 2**64, str(2**64 + 1), "10a", "B", "a", [1, 9], "[1, 10]",
        [2], None,
    ]  # fmt: skip
    order = np.random.default_rng(0).permutation(len(ordered))
    assert values.rank_values([ordered[i] for i in order]).tolist() == order.tolist()
    assert values.rank_values(["5", 5.0, 4, 5]).tolist() == [1, 2, 0, 3]


@pytest.mark.parametrize(
    "items", [["a", "it's", 'a "b"', "c, d]", "é\n"], [1, -22, 333], [1.0, 2.5], list(range(99))]
)
def test_a_list_is_read_however_it_was_printed(items):
    for saved in (items, np.array(items), json.dumps(items), str(items), str(np.array(items))):
        assert values.to_list(saved) == items


@pytest.mark.parametrize("text", ["a", "[a]", "[1] and more", "['open", "[01]", "[" * 100_000])
def test_text_that_spells_no_list_is_one_item(text):
    assert values.to_list(text) == [text] and values.canonicalize(text) == text


def test_a_constraint_list_that_numpy_has_shortened_is_refused():
    with pytest.raises(values.FieldValueError, match="saved with"):
        values.encode_constraint_value(str(np.arange(2000)))
    for whole in ("and so on...", "['a...', '...']"):
        assert values.decode_values([values.encode_constraint_value(whole)]) == [whole]


@pytest.mark.parametrize(
    ("store", "limit"),
    [(values.encode_kept_value, 32 << 10), (values.encode_constraint_value, 4 << 20)],
)
def test_a_value_may_reach_its_size_limit_but_not_exceed_it(store, limit):
    assert len(store("x" * (limit - 2))) == limit
    with pytest.raises(values.FieldValueError, match="over the limit"):
        store("x" * (limit - 1))


def test_a_vector_is_stored_as_float32():
    for saved in ([1, 2.5], np.array([1, 2.5]), "[1, 2.5]", "[1.  2.5]"):
        assert np.frombuffer(values.encode_vector(saved), np.float32).tolist() == [1, 2.5]
    assert values.encode_vector(None) is None
    for bad in ("words", [1, [2]], {"a": 1}, [10**400]):
        with pytest.raises(values.FieldValueError, match="vector of numbers"):
            values.encode_vector(bad)


@pytest.mark.parametrize(
    ("found", "kind"),
    [
        ([None], None),
        ([1, None], "int"),
        ([1, 2.5], "float"),
        ([True], "bool"),
        (["a"], "string"),
        ([1, "a"], "json"),
        ([1, True], "json"),
        ([[1]], "json"),
        ([2**63], "json"),
    ],
)
def test_a_field_has_the_type_that_holds_all_its_values(found, kind):
    assert values.infer_type(found) == kind


def test_an_id_stays_as_it_was_written():
    given = [7, 7.0, "007", b"a", "\ud800", None, float("nan")]
    assert list(map(values.to_id, given)) == ["7", "7.0", "007", "a", "\\ud800", None, None]


def test_links_resolve_to_the_first_of_equal_ids_without_repeats_or_self_links():
    ids = ["a", "7.0", "b", "b", None]
    links = [[7, "7", "a", "absent"], "b", None, "['a' 'b']", [None, "a"]]
    pairs = np.c_[values.resolve_links(links, ids)].tolist()
    assert pairs == [[0, 1], [1, 2], [3, 0], [4, 0]]
