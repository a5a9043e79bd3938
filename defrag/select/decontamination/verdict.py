"""Decide whether a stretch of a document holds an evaluation item. Three tests must all pass.

1. The document has most of the question. An item that was made from a template differs from other
   items only in details, so the document must have all of it, with its choices.
2. The document poses the exercise, and is not just the article that the item quotes.
3. What it has is enough to tell the item from any other text.

All lengths and weights here count folded letters.
"""

from defrag.select.decontamination.evidence import (
    ENOUGH_LETTERS_IF_COMPLETE,
    ENOUGH_WEIGHT,
    MOST,
    Evidence,
    IndexedItem,
    add_lengths,
    add_weights,
)

_NEARLY_ALL = 0.95
#: Code has no asking sentence that would tell it from a similar function, so more of it must match.
_MOST_OF_CODE = 0.8
#: A question may be made of the usual phrases of its subject if it is found only in pieces, or if it
#: comes with choices, and above all if it has a passage too. Alone, it must then weigh more.
_ENOUGH_IF_PERHAPS_USUAL = 60
_ENOUGH_IF_LIKELY_USUAL = 120
#: Support of less weight, such as a one-word answer, may be nearby by chance.
_LEAST_SUPPORT = 9
#: An answer of this weight is a worked solution, which no article that the item quotes would have.
_WORKED_SOLUTION_WEIGHT = 100


def holds_item(item: IndexedItem, evidence: Evidence) -> bool:
    """Return whether a document holds an item, given what it has of it."""
    tests = (_has_most_of_question, _poses_exercise, _is_enough)
    return all(test(item, evidence) for test in tests)


def _has_most_of_question(item: IndexedItem, evidence: Evidence) -> bool:
    lacks_choices = bool(item.choices) and not evidence.has_nearly_all_choices
    if item.is_templated:
        return bool(evidence.ends_of_whole_question) and (not lacks_choices or evidence.has_passage)
    if lacks_choices:  # With other choices, a similar question is another item on the same facts.
        return evidence.question_weight >= _NEARLY_ALL * item.question_weight
    is_code = not any(sentence.is_asking for sentence in item.question)
    most = _MOST_OF_CODE if is_code else MOST
    if evidence.question_weight >= most * item.question_weight or evidence.ends_of_whole_question:
        return True

    # Distinctive choices make up for some of the question.
    if evidence.has_distinctive_choices:
        weight_with_choices = item.question_weight + sum(map(add_weights, item.choices))
        if evidence.question_weight + evidence.choice_weight >= MOST * weight_with_choices:
            return True

    # The first or the last line may be another, such as a function's signature.
    for line in {item.question[0].part, item.question[-1].part}:
        rest = [sentence for sentence in item.question if sentence.part != line]
        rest_weight = add_weights(rest)
        if rest_weight >= item.question_weight / 2 and evidence.weigh(rest) >= most * rest_weight:
            return True
    return False


def _poses_exercise(item: IndexedItem, evidence: Evidence) -> bool:
    """Return whether the document has the asking sentences, or else something that no source has."""
    if item.is_quotation:
        return all(map(evidence.has_twice, item.required)) or evidence.has_distinctive_choices
    asking = [sentence for sentence in item.question if sentence.is_asking]
    if all(map(evidence.has_asking_sentence, asking)):
        return True
    if evidence.has_distinctive_choices or evidence.answer_weight >= _WORKED_SOLUTION_WEIGHT:
        return True
    if evidence.ends_of_whole_question and evidence.has_nearly_all_choices:
        return True
    if asking[-1].has_question_mark:
        return evidence.is_asked_and_answered(asking[-1])
    return evidence.following_answer_length > 0


def _is_enough(item: IndexedItem, evidence: Evidence) -> bool:
    if _is_complete(item, evidence):
        return True
    weight = evidence.question_weight
    if item.choices and item.passages:
        enough_alone = _ENOUGH_IF_LIKELY_USUAL
    elif item.choices or not evidence.ends_of_whole_question:
        enough_alone = _ENOUGH_IF_PERHAPS_USUAL
    else:
        enough_alone = ENOUGH_WEIGHT
        # Common phrases still make a distinctive question, if no other item has them all.
        weight = max(weight, evidence.found_question_length / item.sharers)
    if weight >= enough_alone:
        return True
    support = evidence.choice_weight + evidence.answer_weight + evidence.passage_weight
    return support >= _LEAST_SUPPORT and weight + support >= ENOUGH_WEIGHT


def _is_complete(item: IndexedItem, evidence: Evidence) -> bool:
    """Return whether the whole question is there, with its choices or one of its answers."""
    if not evidence.ends_of_whole_question:
        return False
    if item.passages and item.sharers > 1 and not evidence.has_passage:
        return False  # It is the passage that tells this item from the others.
    if not item.choices:
        support_length = evidence.following_answer_length
    elif evidence.has_nearly_all_choices:
        support_length = sum(map(add_lengths, evidence.found_choices))
    else:
        return False
    length = evidence.found_question_length + support_length
    return support_length > 0 and length >= ENOUGH_LETTERS_IF_COMPLETE
