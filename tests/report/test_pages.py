"""The pages of folders and comparisons work in a real browser at a phone's width."""

import shutil
from collections import Counter
from itertools import combinations

import pytest
from support import FIXTURES, cli, topical

import defrag

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH"),
]
MARKUP = "</pre><script>document.title='ran'</script><img src=x> &amp; {{ 7*7 }} and so on"
ROWS = [
    r | {"id": f'"><b>{i}', "text": f"{MARKUP}\n{r['text']}", "site": f"<b>{i % 3 // 2}{'x' * 90}"}
    for i, r in enumerate(topical(120))
]
OPTIONS = {"tokenizer": "bytes", "chunk_size": 2048}


@pytest.fixture(scope="module")
def opened():
    """Return a function that loads a page, opens its first chunk, and checks that text is inert."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)

        def with_a_chunk_open(path):
            page, requests = browser.new_page(viewport={"width": 360, "height": 700}), []
            page.on("request", lambda request: requests.append(request.url))
            page.goto(path.as_uri())
            chunk = page.locator(".list[open] .chunk").first
            assert not chunk.locator("pre").first.is_visible()
            chunk.locator("summary").click()
            assert page.locator("script, img, b").count() == 0 and len(requests) == 1
            assert page.evaluate("document.documentElement.scrollWidth") == 360
            return page, chunk

        yield with_a_chunk_open


@pytest.mark.parametrize("sweep", [None, {"effort": [0.5, 1, 2]}], ids=str)
def test_a_comparison_page_shows_every_configuration(tmp_path, opened, sweep):
    named = {"<b>one": "bm25", "a long name " * 9: "bm25,threshold=0.2"}
    path, options = tmp_path / "a.html", {"retrievers": named, "topic_field": "topic", **OPTIONS}
    result = defrag.compare(ROWS, html=path, sweep=sweep, **options)
    with pytest.raises(defrag.DefragError, match="--overwrite"):
        defrag.compare(ROWS, html=path, **options)
    page, chunk = opened(path)
    assert page.locator("h1 + #verdict p").first.inner_text() == result["verdict"][0]
    assert chunk.locator("pre").first.inner_text() in {row["text"] for row in ROWS}
    assert page.locator(".list[open] > summary").all_text_contents() == [result["winner"]]
    plot = page.locator("svg").first
    assert plot.get_attribute("aria-label") == "Same-topic rate (pair test)"
    assert plot.locator("circle").count() == len(result["packings"])
    boxes = [label.bounding_box() for label in plot.locator("text").all()]
    for a, b in combinations(boxes, 2):
        sides = (("x", "width"), ("y", "height"))
        assert any(a[at] + a[size] <= b[at] or b[at] + b[size] <= a[at] for at, size in sides)


def test_a_folders_page_shows_its_own_fields_chunks_and_boilerplate(pack, tmp_path, opened):
    folder = pack(ROWS, keep_field="site", **OPTIONS)
    cli("report", folder.path, "--html", path := tmp_path / "a.html")
    page, chunk = opened(path)
    tokens = Counter()
    for row in ROWS:
        tokens[row["site"]] += len(row["text"]) + 1
    bars = page.locator("figure", has_text="By field site").locator("span").all_inner_texts()
    assert bars == [x for k, n in tokens.most_common() for x in (k, f"{n / tokens.total():.1%}")]
    spans = folder.explain(folder.find("largest", 1)[0])
    assert chunk.locator("pre").all_inner_texts() == [span["text"] for span in spans]
    reasons = [", ".join(span["shared_terms"]) for span in spans if span["score"]]
    assert chunk.locator("em").all_inner_texts() == reasons and "script" not in str(reasons)
    assert MARKUP in page.locator("body > pre").first.inner_text()
    weakest = page.locator(".list", has_text="Weakest groups").locator(".chunk > summary").first
    assert weakest.get_attribute("title") == f"chunk {folder.find('weakest', 1)[0]}"


def test_the_weakest_chunk_has_the_lowest_scores(packed):
    def strength(chunk):
        own = [span["score"] * span["fit"] for span in packed.trace(chunk=chunk) if span["score"]]
        return sum(own) / len(own) if own else 2

    assert packed.find("weakest", 3) == sorted(range(len(packed)), key=strength)[:3]


def test_every_kind_of_folder_has_a_page(pack, tmp_path):
    plain = pack(ROWS[:9], 256, strategy="pad")
    defrag.remove(plain, tmp_path / "less", ids=[row["id"] for row in ROWS[:8]])
    examples = pack([{"prompt": "\u202egpj", "completion": "\x1b[31m red"}] * 3)
    blend = defrag.shuffle([plain, pack(ROWS[9:20])], tmp_path / "blend")
    older = [path.parent for path in FIXTURES.glob("*/manifest.json")]
    assert older
    for folder in (tmp_path / "less", *older, blend, examples):
        defrag.PackedFolder(folder).write_page(path := tmp_path / "a.html", overwrite=True)
        assert ("By source" in (text := path.read_text())) >= (folder is blend) and "<pre>" in text
    assert r"\u202egpj" in text and r"\x1b[31m" in text and not {"\x1b", "\u202e"} & set(text)
