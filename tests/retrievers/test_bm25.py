"""BM25 gives the scores of an independent implementation, and its terms ignore the tokenizer."""

import math
import re
from collections import Counter

import numpy as np
import pytest
from rank_bm25 import BM25Okapi
from support import GPT2, TEXTS, topical

from defrag.settings import Settings
from defrag.tokenize.tokenizer import load_tokenizer
from retrievers import BM25Retriever, Fragments, RankBM25Retriever
from retrievers.terms import count_terms, map_terms_to_words


def score_matrix(retriever, texts):
    n = len(texts)
    ids, scores = retriever.index(Fragments.from_texts(texts))(np.arange(n), n, None)
    matrix = np.zeros((n, n + 1))
    matrix[np.arange(n)[:, None], ids] = scores
    return matrix[:, :n]


@pytest.mark.parametrize(
    "retriever", [BM25Retriever(signature_size=None, k1=1.5), RankBM25Retriever(k1=1.5)]
)
def test_scores_equal_rank_bm25_on_words_split_by_a_regex(retriever):
    texts = [record["text"].title() + "." for record in topical(40, topics=4)]
    corpus = [re.findall(r"[a-z]+", text.lower()) for text in texts]
    oracle = BM25Okapi(corpus, k1=1.5, b=0.75)
    frequency = Counter(word for words in corpus for word in set(words))
    oracle.idf = {word: math.log(1 + (40 - n + 0.5) / (n + 0.5)) for word, n in frequency.items()}
    vectors = np.stack([oracle.get_scores([word]) for word in frequency], 1)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    expected = vectors @ vectors.T * (1 - np.eye(40))
    np.testing.assert_allclose(score_matrix(retriever, texts), expected, atol=1e-5)


def count_terms_as_dicts(fragments):
    (counted,) = count_terms(fragments)
    spans = zip(counted.offsets[:-1], counted.offsets[1:], strict=True)
    return [dict(zip(counted.terms[a:b], counted.counts[a:b], strict=True)) for a, b in spans]


@pytest.mark.parametrize("name", [GPT2, "FacebookAI/xlm-roberta-base"])
@pytest.mark.full
def test_terms_do_not_depend_on_how_the_tokenizer_splits_words(name):
    texts = [*TEXTS, "self.parse_args(HTTPServer2) // Привет, МИР"]
    tokenizer = load_tokenizer(name, Settings.from_options(8, {}).options)
    ids, offsets = tokenizer.encode(texts)
    from_tokens = Fragments(ids.astype(np.uint32), offsets, tokenizer.vocabulary.pieces)
    assert count_terms_as_dicts(from_tokens) == count_terms_as_dicts(Fragments.from_texts(texts))


def test_terms_are_lower_case_words_and_character_pairs():
    text = "Parse_ARGS(x2) ÜBER über 富士山"
    spelled = map_terms_to_words(text)
    counted = {
        spelled[term]: count
        for term, count in count_terms_as_dicts(Fragments.from_texts([text]))[0].items()
    }
    assert counted == {"parse": 1, "args": 1, "x2": 1, "über": 2, "富士": 1, "士山": 1}


def test_scripts_without_spaces_find_their_topic():
    texts = [
        "京都の寺は庭園が美しい",
        "電車の運転士になりたい",
        "美しい庭園のある京都の寺院",
        "運転士は電車を止めた",
    ]
    assert score_matrix(BM25Retriever(), texts).argmax(axis=1).tolist() == [2, 3, 0, 1]


def test_the_number_of_threads_does_not_change_the_neighbours():
    texts = [record["text"] for record in topical(700)]
    one, three = (
        BM25Retriever().index(Fragments.from_texts(texts, threads=n))(np.arange(700), 8, None)
        for n in (1, 3)
    )
    assert all(map(np.array_equal, one, three))


def test_the_budgeted_search_finds_most_exact_neighbours_and_their_scores():
    fragments = Fragments.from_texts(record["text"] for record in topical(1500, topics=60))
    queries = np.arange(0, 1500, 5)
    ids, scores = BM25Retriever().index(fragments)(queries, 10, None)
    exact_ids, exact = BM25Retriever(signature_size=None).index(fragments)(queries, 10, None)
    assert (ids[:, :, None] == exact_ids[:, None]).any(axis=2).mean() > 0.9
    assert np.median(abs(scores - exact)) < 1e-3  # candidates are scored with 10-bit weights


def test_token_ids_must_fit_the_vocabulary_unless_there_is_none():
    tokens, offsets = np.array([1 << 30, 5, 1 << 30, 6, 7], np.uint32), np.array([0, 2, 4, 5])
    with pytest.raises(ValueError, match="is outside the vocabulary, which has 8 pieces"):
        BM25Retriever().index(Fragments(tokens, offsets, [b"a"] * 8))
    ids, _ = BM25Retriever().index(Fragments(tokens, offsets))(np.arange(3), 1, None)
    assert ids.ravel().tolist() == [1, 0, -1]
