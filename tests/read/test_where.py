"""--where gives each record the verdict that DuckDB gives for that record alone."""

import csv
import random
from datetime import date, datetime
from decimal import Decimal

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from support import jsonl, load, write

from defrag import DefragError
from defrag.read.records import RecordBlock
from defrag.read.where import WhereFilter
from defrag.read.where_columns import group_by_type, read_column

NAN = float("nan")


def make_block(records, file="a.jsonl"):
    return RecordBlock(records, file, range(1, len(records) + 1), 0, 0)


def judge(condition, records, file="a.jsonl"):
    """Return a character for each record: 1 for true, 0 for false and ? for NULL."""
    where = WhereFilter(condition) if isinstance(condition, str) else condition
    result = where.evaluate(make_block(records, file))
    return "".join(np.where(result.is_unknown, "?", np.where(result.is_true, "1", "0")))


def having(*values):
    """Return records with these values in the field x."""
    return [{"x": value} for value in values]


SPAN = pa.struct({"score": pa.float64(), "kind": pa.string()})
SCHEMA = pa.schema(
    {
        "n": pa.int64(),
        "f": pa.float64(),
        "lang": pa.string(),
        "ok": pa.bool_(),
        "day": pa.date32(),
        "tags": pa.list_(pa.string()),
        "grid": pa.list_(pa.list_(pa.int64())),
        "spans": pa.list_(SPAN),
        "meta": pa.struct({"score": pa.int64(), "site": pa.struct({"name": pa.string()})}),
    }
)
NUMBERS = [
    "n", "F", "meta.score", "meta['score']", "len(tags)", "coalesce(n, 0)", "n // 2", "abs(f - n)",
    "greatest(n, f)", "grid[1][2]", "spans[1].score", "year(day)", "length(lang)", "2", "1.5",
    "list_sum([s.score FOR s IN spans IF s.kind = 'a'])", "CASE WHEN ok THEN n ELSE f END",
    "len(list_filter(grid, lambda n: n[1] > n[2]))", "list_max(list_transform(grid, lambda r, i: i))",
    "len(list_filter(grid, lambda r: len(list_filter(r, lambda f: f > n)) > 0))",
]  # fmt: skip
TEXTS = ["lang", "meta.site.name", "tags[1]", "lang.upper()", "lang[1]", "spans[2].kind", "'a'"]
TESTS = [
    "ok", "'a' IN tags", "lang IN tags", "lang NOT IN ('a', 'B')", "n IN (1, 10)", "meta IS NULL",
    "n >= '3'", "f BETWEEN 1 AND n", "day >= '2024-02-01'", "lang LIKE 'a%'", "tags = ['a']",
    "lang::VARCHAR < 'b'", "n IS DISTINCT FROM 2", "list_has_any(tags, ['a', 'c'])",
]  # fmt: skip


def draw_condition(rng, depth=2):
    if depth > 0 and rng.random() < 0.6:
        form = rng.choice(["({} AND {})", "({} OR {})", "(NOT {} OR {})"])
        return form.format(draw_condition(rng, depth - 1), draw_condition(rng, depth - 1))
    numbers = f"{rng.choice(NUMBERS[:13])} {rng.choice(['<', '>=', '='])} {rng.choice(NUMBERS)}"
    texts = f"{rng.choice(TEXTS[:-1])} {rng.choice(['=', '!='])} {rng.choice(TEXTS)}"
    return f"({rng.choice([numbers, numbers, texts, rng.choice(TESTS)])})"


def draw_value(rng, value_type):
    """Draw a value of an Arrow type. As in JSON, an object leaves out the members that it lacks."""
    if rng.random() < 0.2:
        return None
    if pa.types.is_list(value_type):
        return [draw_value(rng, value_type.value_type) for _ in range(rng.randrange(3))]
    if pa.types.is_struct(value_type):
        members = {member.name: draw_value(rng, member.type) for member in value_type}
        return {name: value for name, value in members.items() if value is not None}
    choices = {
        pa.int64(): [1, 2, 9, 10],
        pa.float64(): [0.5, 2.0, 9.5],
        pa.string(): ["a", "B", "ab", "10"],
        pa.bool_(): [True, False],
        pa.date32(): [date(2023, 12, 31), date(2024, 2, 1)],
    }
    return rng.choice(choices[value_type])


@pytest.mark.parametrize("seed", range(4))
def test_verdicts_on_typed_data_are_those_of_duckdb(seed):
    rng = random.Random(seed)
    records = [draw_value(rng, pa.struct(SCHEMA)) or {} for _ in range(12)]
    table = pa.Table.from_pylist(records, SCHEMA)
    database = duckdb.connect().register("records", table)
    for _ in range(10):
        condition = draw_condition(rng)
        answers = database.sql(f"SELECT {condition} FROM records").fetchall()
        expected = "".join({True: "1", False: "0", None: "?"}[answer] for (answer,) in answers)
        where = WhereFilter(condition)
        assert judge(where, table) == expected, condition
        assert judge(where, records) == expected, condition


ODD_VALUES = [
    None, NAN, 3, 2.5, 2**53 + 1, 2**70, True, "", "10", "9", "2.6", "007", "NA", "2024-03-01",
    [], [1, 2.5], ["10", "9"], [1, "a"], {}, {"k": 3}, {"k": "3", "other": [1]},
]  # fmt: skip


@pytest.mark.parametrize(
    "condition",
    [
        "x > y", "x = y", "x >= 3", "x::VARCHAR LIKE '%.%'", "x // 2 = 1", "length(x) = 2",
        "x = 9007199254740993", "x['k'] > 2", "coalesce(x, y) < 10", "list_max(x) > 2", "x",
    ],
)  # fmt: skip
def test_a_verdict_does_not_depend_on_the_other_records_of_the_block(condition):
    rng = random.Random(condition)
    where = WhereFilter(condition)
    judged = []
    refused = []
    for value in ODD_VALUES:
        record = {"x": value, "y": rng.choice(ODD_VALUES[:11])}
        try:
            judged.append((record, judge(where, [record])))
        except DefragError:
            refused.append(record)
    assert len(judged) >= 3
    for _ in range(3):
        records, verdicts = zip(*rng.choices(judged, k=20), strict=True)
        assert judge(where, list(records)) == "".join(verdicts)
    for record in refused[:3]:
        with pytest.raises(DefragError, match="line 21: --where"):
            judge(where, [*records, record, *records])


@pytest.mark.parametrize(
    ("condition", "records", "verdicts"),
    [
        ("x >= 3", having("10", "2.6", 3, " ", None, NAN, "nan", "1e3"), "101????1"),
        ("x = 3", having("2.6", "3.0", 2.6), "010"),
        ("x IN (7, 8)", having("007", "9"), "10"),
        ("x IN [7, 8]", having("7", "9"), "10"),
        ("x BETWEEN 9 AND 11", having("10", "100"), "10"),
        ("greatest(x, y) > 9", [{"x": "9", "y": "10"}, {"x": "9"}], "10"),
        ("x - y > 0", [{"x": "10", "y": "9"}, {"x": "1", "y": ""}, {"y": "1"}], "1??"),
        ("x > y AND y > 3", [{"x": "10", "y": "9"}], "1"),
        ("x > y", [{"x": "10", "y": 9}, {"x": 2, "y": "11"}], "10"),
        ("x::DOUBLE > y::DOUBLE", [{"x": "10", "y": "9"}, {"x": "", "y": "1"}], "1?"),
        ("TRY_CAST(x AS DOUBLE) > 3", having("NA", "4"), "?1"),
        ("CASE WHEN x THEN y ELSE 0 END > 9", [{"x": "True", "y": "10"}, {"x": "", "y": "10"}], "10"),
        ("coalesce(x, '0') < 3", having(None, "", "10"), "110"),
        ("x % 2 = 1", having(2**53 + 1, str(2**53 + 1), 2**70 + 1, 2**70, 1.5), "11100"),
        ("NOT x", having("False", "1", "", 0, True), "10?10"),
        ("x", having("true", "0", 1, 0, None), "1010?"),
        ("left('abc', x) = 'ab'", having("2", "1"), "10"),
        ("x = '007'", having("007", "7", " 007"), "100"),
        ("x = ''", having("", "a", None), "10?"),
        ("x IS NULL OR x = 'en'", having("", "en", "de", NAN), "1101"),
        ("x = '2024-02-01'", having("2024-02-01", "latest"), "10"),
        ("x >= '2024-02-01'", having("2024-02-01", "2024-02-01T01:00+02:00", "20240301", ""), "101?"),
        ("x < '2024-02-01T12:00:00+02:00'", having("2024-02-01 09:00", "2024-02-01 11:00Z"), "10"),
        ("x < DATE '2024-02-01'", having("2024-01-31T23:00Z", date(2024, 2, 1)), "10"),
        ("year(x) = 2024", having(datetime(2024, 1, 1), "2023-01-01", None), "10?"),
        ("strptime(x, '%d/%m/%Y') > '2024-02-01'", having("12/03/2024", ""), "1?"),
        ("x::VARCHAR < '9'", having("10", "a"), "10"),
        ("x COLLATE nocase < 'b'", having("A", "C"), "10"),
        ("list_sum(x) > 10", having(["9", "2"], [9, 2.5, NAN], [], [1, "2"], None), "11?0?"),
        ("len([s FOR s IN x IF s.v > 9]) = 1", having([{"v": "10"}, {}], [{"V": 1}], []), "100"),
        ("[s FOR s IN x IF s.v > 0][1].w = 1", having([{"v": 1, "w": 1}], [{"v": 1}], []), "1??"),
        ("list_sum([s.v FOR s IN flatten(x)]) > 9", having([[{"v": "9"}, {"v": "1"}]], [[{}]]), "1?"),
        ("list_max([x, y]) > 9", [{"x": "9", "y": "10"}], "1"),
        ("y IN x AND y = 'a'", [{"x": ["a"], "y": "a"}, {}], "1?"),
        ("contains(x, y) OR coalesce(x, '') = ''", [{"x": "ab", "y": "c"}, {}], "01"),
        ("x IS DISTINCT FROM ''", having("", None, "a"), "011"),
        ("len(json_keys(x)) = 2", having({"\udcf6": 1, "k": 2}), "1"),
        ("y IN x OR y[1] = 'a'", [{"x": ["b"]}], "?"),
        ("list_reduce(x, lambda a, x: a + x) = 3", having([1, 2], [4]), "10"),
        ("x.list_filter(lambda y: y > 1).len() = y", [{"x": [1, 2], "y": 1}], "1"),
        ("x IS NOT NULL AND x.k > 1", having({"k": 2}, {}, None, {"K": "0"}), "1?00"),
        ("x->>'k' = 'a'", having({"k": "a"}, {}, '{"k": "b"}', None), "1?0?"),
        ("x[1] = 'e' OR x = 'de' OR lower(x) = 'fr'", having("en", "it", None), "10?"),
        ('"A b" > 1 AND "a B" < 3 AND "Ä" = 1', [{"a b": 2, "Ä": 1}], "1"),
        ('m.k = 1 AND "m.k" = 1', [{"m.k": "1"}, {"m": {"k": 1}}, {"m": 1}], "11?"),
        ("x LIKE 'a%' -- a comment", having("a\udcf6", "b"), "10"),
        ("x >= 0.7", having(np.float32(0.7), Decimal("0.69"), np.int64(1)), "101"),
    ],
)  # fmt: skip
def test_a_condition_gives_these_verdicts(condition, records, verdicts):
    assert judge(condition, records) == verdicts


TEXT_MAP = pa.map_(pa.string(), pa.string())


@pytest.mark.parametrize(
    ("condition", "values", "value_type", "verdicts"),
    [
        ("x >= 0.7", [0.7, 0.6, NAN], pa.float32(), "10?"),
        ("list_min(x) >= 0.7", [[0.7, NAN], [0.6], None], pa.large_list(pa.float32()), "10?"),
        ("x > 9", ["10", "9"], pa.dictionary(pa.int8(), pa.string()), "10"),
        ("x > 9", [2**64 - 1, 9], pa.uint64(), "10"),
        ("x['k'] > 9 AND x['l'] = 'a'", [[("k", "10"), ("l", "a")], [], None], TEXT_MAP, "1??"),
        ("x.k > 9", [[("k", "10")], [("l", "a")], None], TEXT_MAP, "1??"),
        (
            "x.k.j > 1",
            [[("k", {"j": 2})], []],
            pa.map_(pa.string(), pa.struct({"j": pa.int8()})),
            "1?",
        ),
        ("cardinality(x) = 1 AND x.k = 'a'", [[("k", "a")], [], None], TEXT_MAP, "10?"),
        ("x['k'] > 2", ['{"k": 2.6}', '{"k": "1"}', None], pa.json_(), "10?"),
        ("x > '2024-01-01'", [datetime(2024, 1, 1, 1)], pa.timestamp("us", "Asia/Tokyo"), "1"),
    ],
)
def test_a_typed_column_keeps_its_type(condition, values, value_type, verdicts):
    assert judge(condition, pa.table({"x": pa.array(values, value_type)})) == verdicts


def test_fields_of_the_path_are_typed_like_any_other():
    file = "year=2020/day=2020-05-01/web/a.jsonl"
    condition = "year > 999 AND day < '2020-10-01' AND folder = 'web'"
    assert judge(condition, [{}, {"year": "99"}], file) == "10"


@pytest.mark.parametrize(
    ("condition", "record", "message"),
    [
        ("x > y", {"x": "10", "y": "9"}, "Write x::DOUBLE .* x::VARCHAR for alphabetical order"),
        ("x >= '3'", {"x": "10"}, "Write x::DOUBLE"),
        ("x BETWEEN '1' AND '9'", {"x": "10"}, "Write x::DOUBLE"),
        ("lower(x) < 'm'", {"x": "a"}, r"Write lower\(x\)::DOUBLE"),
        ("left(x, 10) > '2024-01-01'", {"x": "2024/01/10"}, "::TIMESTAMPTZ"),
        ("(x->'k') >= 3", {"x": '{"k": 2.6}'}, "::DOUBLE"),
        ("greatest(x, y) = '9'", {"x": "10", "y": "9"}, "Write x::DOUBLE"),
        ("list_max(x) = '9'", {"x": ["10", "9"]}, r"Write x::DOUBLE\[\]"),
        ("len([s FOR s IN x IF s > '9']) > 0", {"x": ["10"]}, "Write s::DOUBLE"),
        ("x > 3", {"x": "NA"}, "needs a number in the field 'x', not 'NA'.*TRY_CAST"),
        ("x >= '2024-02-01'", {"x": "45301"}, "needs an ISO date in the field 'x', not '45301'"),
        ("x >= '2024-02-01'", {"x": "1701011200000"}, "needs an ISO date"),
        ("NOT x", {"x": "maybe"}, "needs true or false"),
        ("x[1] = 1", {"x": [str(2**53 + 1)]}, "would round"),
        ("x > 3 AND length(x) = 5", {"x": "01234"}, "uses the field 'x' as text.*x::DOUBLE"),
        ("x > 3 AND x || '' = '007'", {"x": "007"}, "uses the field 'x' as text"),
        ("x != 'GPL'", {"x": ["GPL"]}, r"x is \['GPL'\].*'a' IN x"),
        ("x NOT IN ('GPL', 'AGPL')", {"x": []}, "'a' IN x"),
        ("x = 'en'", {"x": 5}, "x is 5.*::VARCHAR"),
        ("x > 1", {"x": 10**400}, "--where fails"),
        ("x + 1", {"x": 1}, "true or false"),
    ],
)
def test_an_error_names_the_record_and_says_what_to_write(condition, record, message):
    with pytest.raises(DefragError, match=f"a.jsonl, line 1: .*{message}"):
        judge(condition, [record, record])


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("x > geomean(x)", "cannot use geomean"),
        ("unnest(x) = 1", "cannot use unnest"),
        ("x > current_date", "cannot use current_date"),
        ("age(x) > INTERVAL 1 DAY", "cannot use age"),
        ("row_number() OVER () > x", "cannot use window"),
        ("len([s FOR s IN x IF random() < s]) > 0", "cannot use random"),
        ("x) OR (y", "one SQL expression"),
        ("x FROM y", "one SQL expression"),
        ("x; SELECT 1", "one SQL expression"),
        ("len([s FOR s IN [1]]) = 1", "names no field"),
        ("x = 'K\udcf6ln'", "not UTF-8"),
        pytest.param("x" + " + 1" * 990 + " > 2", "nested too deeply|depth", id="deep"),
    ],
)
def test_a_condition_is_refused_before_any_record_is_read(condition, message):
    with pytest.raises(DefragError, match=message):
        WhereFilter(condition)


def test_a_misspelt_member_in_a_lambda_is_an_error_but_empty_lists_are_not(pack):
    condition = "len(list_filter(spans, lambda s: s.scroe > 0.5)) = 0"
    with pytest.raises(DefragError, match=r"no record has a value in the field 'spans\[\].scroe'"):
        pack([{"text": "a", "spans": [{"score": 1}]}, {"text": "b", "spans": []}], where=condition)
    assert len(pack([{"text": "b", "spans": []}], where=condition)) == 1


def test_members_that_the_condition_does_not_read_cost_no_further_query():
    records = having(*([{"v": 1, f"key{number}": number}] for number in range(100)))
    where = WhereFilter("x IS NOT NULL AND len(list_filter(x, lambda s: s.v > 0)) = len(x)")
    column = read_column(make_block(records), *where._condition.columns[0])
    assert len(list(group_by_type([column]))) == 1
    assert judge(where, records) == "1" * 100


def test_integers_floats_and_gaps_share_a_query_where_they_are_only_compared_with_constants():
    records = [{"x": x, "y": y} for x in (1, 2.5, None, NAN) for y in ("a", None)]
    where = WhereFilter("x BETWEEN 2 AND 3 OR y != 'a'")
    columns = [read_column(make_block(records), *column) for column in where._condition.columns]
    assert len(list(group_by_type(columns))) == 1
    assert judge(where, records) == "0?11????"


def test_csv_and_a_packed_folder_give_the_verdicts_of_json(pack, tmp_path):
    records = [
        {"id": "a", "text": "a", "up": 10, "down": 9, "day": "2024-03-01"},
        {"id": "b", "text": "b", "up": 2, "down": 11, "day": "2024-03-01"},
        {"id": "c", "text": "c", "up": None, "down": 1, "day": "2024-01-01"},
    ]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([records[0], *(record.values() for record in records)])
    folder = pack(tmp_path / "a.csv", keep_field=["up", "down", "day"]).path
    for source in (write(tmp_path / "a.jsonl", jsonl(records)), tmp_path / "a.csv", folder):
        packed = pack(source, where="up - down > 0 AND day >= '2024-02-01'")
        assert [span["id"] for span in load(packed.path)[1]] == ["a"]
