"""This module renders a conversation with a chat template, and finds the text that is trained on.

`ChatTemplate` renders as transformers does. `RenderedConversation` then locates the assistant's
turns in the text, and notes what the template has left out. examples.py turns those ranges of
characters into target tokens.

A template may mark the turns itself, with {% generation %} blocks. Without those, a turn runs from
the end of the prompt that asks for it to the end of the text that stops after it. Both are found by
rendering only the first messages. Many templates rewrite earlier turns once others follow, so such
a partial text need not be a prefix of the whole. The two are then aligned at anchors: unique words
that are put into each message, and taken out again after rendering.
"""

import functools
import json
import re
from collections.abc import Callable
from dataclasses import replace
from datetime import date
from functools import cached_property, partial
from itertools import accumulate, pairwise
from os.path import commonprefix
from typing import TYPE_CHECKING, Any, NamedTuple

from defrag.folder.manifest import ChatIdentity
from defrag.support.errors import DefragError
from defrag.tokenize.messages import (
    REASONING_KEYS,
    BadConversation,
    Conversation,
    Message,
    ToolCall,
)

if TYPE_CHECKING:
    import jinja2

#: The start and the end of a range of characters in a rendered conversation.
TextRange = tuple[int, int]

# On request, these private-use characters surround the text of each {% generation %} block.
_GENERATION_START = "\ue0f1"
_GENERATION_END = "\ue0f2"
# A word in trial conversations, which shows whether and where a template prints a value.
_PROBE = "Probe"

# An anchor holds its message's index and its kind. The kind is _TEXT, _REASONING, or _CALL and the
# call's index within the message.
_ANCHOR_PATTERN = re.compile(r"Qz(\d+)(t|r|c\d+)zQ")
_TEXT = "t"
_REASONING = "r"
_CALL = "c"

# A marker is a special token, or anything that looks like one, such as <think> or [/INST].
_LOOKS_LIKE_A_MARKER = r"<[^<>\s]{1,40}>|\[/?[A-Z_]{3,20}\]"
# Markers are searched for within this many characters of a position.
_MAX_MARKER_LENGTH = 64

_NO_END_MARKER = "puts no end marker after a trained turn, so the model cannot learn to stop"


class ChatTemplate:
    """A compiled chat template, with what trial conversations have shown about its habits."""

    def __init__(self, source: str, chat: ChatIdentity) -> None:
        self.source = source
        self._template = _compile_template(source)
        self.has_generation_blocks = bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", source))
        self._variables: dict[str, object] = {"documents": None, **chat["variables"]}
        if "date" in chat:
            self._variables["strftime_now"] = date.fromisoformat(chat["date"]).strftime

        # Each of these two adaptations is switched on for a trial, and stays on if it helps.
        self._needs_content_parts = False
        self._needs_arguments_as_text = False
        question: Message = {"role": "user", "content": "Question"}
        answer: Message = {"role": "assistant", "content": _PROBE}
        # Templates of models that also see images may take a content only as a list of parts.
        if _PROBE not in self.try_render(question, answer):
            self._needs_content_parts = True
            self._needs_content_parts = _PROBE in self.try_render(question, answer)

        before_answer, _, after_answer = self.try_render(question, answer).rpartition(_PROBE)
        #: The text that follows an answer that is the last message.
        self.after_last_answer = after_answer
        #: Whether the template ends with the prompt for an answer even when it is not asked to.
        self.always_prompts = before_answer == self.try_render(question)

        function = {"name": "f", "arguments": {_PROBE: 1}}
        call = {"type": "function", "id": "123456789", "function": function}
        calling_answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        # Some templates join a call's arguments to a string. With a dict that fails, or prints the
        # keys in Python's single quotes.
        if not re.search(f"(?<!'){_PROBE}", self.try_render(question, calling_answer)):
            self._needs_arguments_as_text = True
            self._needs_arguments_as_text = _PROBE in self.try_render(question, calling_answer)

    def render(
        self, conversation: Conversation, *, add_prompt: bool = False, mark_generation: bool = False
    ) -> str:
        """Return the conversation's text, or raise BadConversation if the template refuses it.

        `add_prompt` appends the prompt for a further answer. `mark_generation` puts
        _GENERATION_START and _GENERATION_END around the text of each {% generation %} block.
        """
        messages = conversation.messages
        if self._needs_content_parts or self._needs_arguments_as_text:
            messages = [self._adapt_message(message) for message in messages]
        variables = {
            **self._variables,
            "tools": conversation.tools,
            **conversation.template_variables,
            "messages": messages,
            "add_generation_prompt": add_prompt,
            "defrag_marks": mark_generation,
        }
        try:
            return str(self._template.render(variables))
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadConversation(
                f"The chat template refuses this conversation ({error})."
            ) from error

    def render_with_retry(self, conversation: Conversation) -> tuple[Conversation, str]:
        """Render a conversation as it is, or else with the defaults that strict templates need.

        Return the form that the template accepted, and its text.
        """
        try:
            return conversation, self.render(conversation)
        except BadConversation:
            completed = conversation.fill_in_defaults()
            if completed == conversation:
                raise
            return completed, self.render(completed)

    def try_render(self, *messages: Message) -> str:
        """Return the text of a trial conversation, or "" if the template refuses it."""
        try:
            trial = Conversation(list(messages), trained=[], tools=None, template_variables={})
            return self.render(trial)
        except BadConversation:  # A record that meets the same fault will report it.
            return ""

    def _adapt_message(self, message: Message) -> Message:
        """Return the message with its content and arguments in the form that this template needs."""
        if self._needs_content_parts and "content" in message:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        if self._needs_arguments_as_text and message.get("tool_calls"):
            calls = [_change_function(call, _serialize_arguments) for call in message["tool_calls"]]
            message = message | {"tool_calls": calls}
        return message


def _change_function(call: ToolCall, change: Callable[[ToolCall], ToolCall]) -> ToolCall:
    """Apply `change` to a call's name and arguments, whether the call is bare or wrapped."""
    if "function" in call:
        return call | {"function": change(call["function"])}
    return change(call)


def _serialize_arguments(function: ToolCall) -> ToolCall:
    """Return a bare call with its arguments as JSON text, unless they already are text."""
    if isinstance(function["arguments"], str):
        return function
    return function | {"arguments": _to_json(function["arguments"])}


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Stand in for Jinja's `tojson` filter, as in transformers: it escapes no HTML or Unicode."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.lru_cache(maxsize=4)
def _compile_template(source: str) -> "jinja2.Template":
    """Compile a chat template in a sandbox that offers what the one in transformers does."""
    import jinja2
    import jinja2.ext
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class GenerationBlocks(jinja2.ext.Extension):
        """Renders {% generation %} blocks, and marks their ends if `defrag_marks` is true."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            line = next(parser.stream).lineno
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            call = self.call_method("_render_block", [jinja2.nodes.Name("defrag_marks", "load")])
            return jinja2.nodes.CallBlock(call, [], [], body, lineno=line)

        def _render_block(self, add_marks: bool, caller: Callable[[], str]) -> str:
            text = caller()
            return f"{_GENERATION_START}{text}{_GENERATION_END}" if add_marks else text

    def raise_exception(message: str) -> None:
        raise jinja2.TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[GenerationBlocks, "jinja2.ext.loopcontrols"],
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=raise_exception)
    try:
        return environment.from_string(source)
    except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
        raise DefragError(
            f"The chat template is not valid Jinja ({error}). Correct it, or give another with "
            "--chat-template."
        ) from error


class _Anchor(NamedTuple):
    """A unique word that is put into a message, to find that message in the rendered text."""

    message_index: int
    kind: str

    def spell(self) -> str:
        return f"Qz{self.message_index}{self.kind}zQ"


class _AnchoredText(NamedTuple):
    """A text from which the anchors were taken out, and the position where each first stood."""

    text: str
    positions: dict[_Anchor, int]


class _Alignment(NamedTuple):
    """How the text of the first few messages lines up with the text of the whole conversation."""

    #: The position in the whole text up to which the partial text matches it.
    end: int
    #: Whether the partial text goes on after that with more than white space.
    has_leftover: bool


class RenderedConversation:
    """The text of one conversation, in which the trained turns can be located."""

    def __init__(
        self, template: ChatTemplate, conversation: Conversation, special_pattern: re.Pattern[str]
    ) -> None:
        self._template = template
        self._special_pattern = special_pattern
        self._marker_pattern = _compile_marker_pattern(special_pattern)
        self._conversation, self.text = template.render_with_retry(conversation)
        self._messages = self._conversation.messages
        #: Why the text would teach the wrong thing. `find_trained_ranges` adds to these.
        self.faults = list(conversation.faults)
        #: What the template leaves out by design. `find_trained_ranges` adds to these.
        self.notices: set[str] = set()
        self._turns_without_end_marker: set[int] = set()
        self._has_aligned_by_anchors = False

    def find_trained_ranges(self) -> list[TextRange]:
        """Return the ranges of the text that are trained on, and collect `faults` and `notices`."""
        self._check_tools_are_shown()
        self._check_messages_are_shown()
        trained = self._conversation.trained
        answers = [i for i, message in enumerate(self._messages) if message["role"] == "assistant"]

        # One generation block may cover two answers in a row, of which only one is trained.
        adjacent_answers = [(a, b) for a, b in pairwise(answers) if b == a + 1]
        blocks_are_usable = all((a in trained) == (b in trained) for a, b in adjacent_answers)
        if self._template.has_generation_blocks and blocks_are_usable:
            blocks = self._find_generation_blocks()
            if blocks:
                return self._keep_trained_blocks(blocks, answers)

        ranges = [text_range for index in trained for text_range in self._locate_turn(index)]
        if any(start == end for start, end in ranges):
            self._add_fault("writes no text for a turn that is to be trained on")
        if trained and self._turns_without_end_marker.issuperset(trained):
            self._add_fault(_NO_END_MARKER)
        return ranges

    def _add_fault(self, what_the_template_does: str) -> None:
        advice = "Give another template with --chat-template, or correct the record."
        self.faults.append(f"The chat template {what_the_template_does}. {advice}")

    def _find_generation_blocks(self) -> list[TextRange]:
        """Return the non-empty {% generation %} blocks, or none if marking them changes the text."""
        marked_text = self._template.render(self._conversation, mark_generation=True)
        pieces = re.split(f"[{_GENERATION_START}{_GENERATION_END}]", marked_text)
        if "".join(pieces) != self.text:
            return []
        mark_positions = list(accumulate(len(piece) for piece in pieces[:-1]))
        blocks = zip(mark_positions[::2], mark_positions[1::2], strict=False)
        return [(start, end) for start, end in blocks if start < end]

    def _keep_trained_blocks(self, blocks: list[TextRange], answers: list[int]) -> list[TextRange]:
        """Return the generation blocks that belong to trained answers.

        `answers` are the indices of all the assistant's messages. A block belongs to the answer
        that it overlaps most, or else lies nearest to.
        """
        trained = self._conversation.trained
        if answers == trained:
            return blocks
        ranges_by_answer = {index: self._locate_turn(index) for index in answers}

        def measure_overlap(block: TextRange, answer: int) -> int:
            """Return the length of the overlap, which is negative if there is a gap."""
            block_start, block_end = block
            ranges = ranges_by_answer[answer]
            return max(min(block_end, end) - max(block_start, start) for start, end in ranges)

        return [b for b in blocks if max(answers, key=partial(measure_overlap, b)) in trained]

    def _locate_turn(self, index: int) -> list[TextRange]:
        """Return the range of the assistant's message at `index`, or two if others interrupt it."""
        start = self._find_turn_start(index)
        end = self._find_turn_end(index)
        if not self._has_aligned_by_anchors:
            # The partial texts were prefixes of the whole, so no other message lies in between.
            return [(start, max(start, end))]

        anchors = self._anchor_positions
        turn_is_hidden = BadConversation(
            f"The chat template hides where message {index + 1} is in the rendered text, so the "
            "tokens to train on cannot be found. Give another template with --chat-template."
        )
        if end <= start and any(anchor.message_index == index for anchor in anchors):
            raise turn_is_hidden
        messages_inside = {a.message_index for a, place in anchors.items() if start < place < end}
        if messages_inside <= {index}:
            return [(start, max(start, end))]

        # The template puts the results of the turn's calls between those calls and the turn's text.
        message = self._messages[index]
        is_only_reasoning = message.get("content", "").rstrip().endswith("</think>")
        anchor_position = anchors.get(_Anchor(index, _REASONING if is_only_reasoning else _TEXT))
        if anchor_position is None or not message.get("tool_calls"):
            raise turn_is_hidden
        text_start = anchor_position - _find_place_for_anchor(message["content"].strip())
        calls_end = self._find_turn_end(index, stand_in=message | {"content": ""})
        return [(start, calls_end), (text_start, end)]

    def _find_turn_start(self, index: int) -> int:
        """Return where the assistant's message at `index` starts, after the prompt that asks for it."""
        stand_in = {"role": "assistant", "content": "\0"}
        if index == 0:
            # There is no prompt, so the turn starts where it first differs from another answer.
            other = replace(self._conversation, messages=[stand_in, *self._messages[1:]])
            shared_text = commonprefix([self._template.render(other), self.text])
            return self._move_to_marker_start(len(shared_text))
        alignment = self._align(index, add_prompt=True)
        if "add_generation_prompt" not in self._template.source:
            # The template writes no prompt, so only a stand-in shows where an answer would begin.
            alignment = self._align(index + 1, stand_in=stand_in)
        return alignment.end

    def _find_turn_end(self, index: int, stand_in: Message | None = None) -> int:
        """Return where the assistant's message at `index` ends, after the marker that closes it.

        With a `stand_in`, return how far the text goes if that takes the message's place.
        """
        alignment = self._align(index + 1, stand_in=stand_in)
        end = len(self.text[: alignment.end].rstrip())
        next_visible = len(self.text) - len(self.text[alignment.end :].lstrip())
        next_marker = self._marker_pattern.match(self.text, next_visible)

        message = self._messages[index]
        content = message.get("content", "").strip()
        has_calls = bool(message.get("tool_calls"))
        ends_with_content = self.text.endswith(content, 0, end) if content else not has_calls

        after_last_answer = self._template.after_last_answer
        if not after_last_answer.strip():
            # The template closes no answer, so it is the next role's marker that stops the model.
            if next_marker and self._special_pattern.match(next_marker[0]):
                return next_marker.end()
            if ends_with_content or has_calls:
                self._turns_without_end_marker.add(index)
            return end

        # A tag at the end of the answer's own content closes nothing.
        nearby = self._marker_pattern.finditer(self.text, max(end - _MAX_MARKER_LENGTH, 0), end)
        is_closed = any(
            marker.end() == end and (not ends_with_content or marker[0] in after_last_answer)
            for marker in nearby
        )
        # A turn that others follow may end in another marker than a last turn does.
        if alignment.has_leftover and next_marker and not is_closed:
            return next_marker.end()
        return end

    def _align(
        self, count: int, *, add_prompt: bool = False, stand_in: Message | None = None
    ) -> _Alignment:
        """Render the first `count` messages, and find how far that text reaches in the whole text.

        `stand_in` takes the place of the last of those messages.
        """
        if count == len(self._messages) and stand_in is None:
            return _Alignment(len(self.text.removesuffix(self._unasked_prompt)), has_leftover=False)
        partial_text = self._render_first(self._conversation, count, add_prompt, stand_in)
        if self.text.startswith(partial_text):
            return _Alignment(len(partial_text), has_leftover=False)

        # The template rewrites earlier turns, so the texts are compared from the last anchor on
        # that both have.
        anchored = self._anchored_conversation
        if stand_in is not None and not stand_in["content"]:
            stand_in = stand_in | {"tool_calls": anchored.messages[count - 1]["tool_calls"]}
        rest, positions = _remove_anchors(self._render_first(anchored, count, add_prompt, stand_in))
        start = 0
        shared_anchors = [anchor for anchor in positions if anchor in self._anchor_positions]
        if shared_anchors:
            start = self._anchor_positions[shared_anchors[-1]]
            rest = rest[positions[shared_anchors[-1]] :]
        matched = len(commonprefix([rest, self.text[start : start + len(rest)]]))
        end = self._move_to_marker_start(start + matched)
        return _Alignment(end, has_leftover=bool(rest[matched:].strip()))

    def _render_first(
        self, conversation: Conversation, count: int, add_prompt: bool, stand_in: Message | None
    ) -> str:
        """Return the text of the first `count` messages, of which `stand_in` replaces the last."""
        messages = conversation.messages[:count]
        if stand_in is not None:
            messages[-1] = stand_in
        text = self._template.render(
            replace(conversation, messages=messages), add_prompt=add_prompt
        )
        return text if add_prompt else text.removesuffix(self._unasked_prompt)

    def _move_to_marker_start(self, position: int) -> int:
        """Return the start of the marker that `position` is inside, or else `position` itself.

        Two texts may part within a marker, because two different markers can begin alike.
        """
        search_start = max(position - _MAX_MARKER_LENGTH, 0)
        search_stop = position + _MAX_MARKER_LENGTH
        for marker in self._marker_pattern.finditer(self.text, search_start, search_stop):
            if marker.start() < position < marker.end():
                return marker.start()
        return position

    @cached_property
    def _unasked_prompt(self) -> str:
        """The prompt for a further answer, if the template always ends with one, and otherwise ""."""
        if not self._template.always_prompts:
            return ""
        after_last_answer = self._template.after_last_answer
        end_marker = self._marker_pattern.search(after_last_answer)
        return after_last_answer[end_marker.end() :] if end_marker else ""

    @cached_property
    def _anchored_conversation(self) -> Conversation:
        """The conversation with an anchor in each text, each reasoning and each call's name.

        An empty tool result gets an anchor too, unless the template then writes it differently.
        """
        messages = [_add_anchors(message, index) for index, message in enumerate(self._messages)]
        with_filled_results = []
        for index, message in enumerate(messages):
            if (
                message["role"] == "tool"
                and "content" in message
                and not message["content"].strip()
            ):
                message = message | {"content": message["content"] + _Anchor(index, _TEXT).spell()}
            with_filled_results.append(message)
        if with_filled_results != messages:
            candidate = replace(self._conversation, messages=with_filled_results)
            if _ANCHOR_PATTERN.sub("", self._template.render(candidate)) == self.text:
                return candidate
        return replace(self._conversation, messages=messages)

    @cached_property
    def _anchored_text(self) -> _AnchoredText:
        """The rendering of `_anchored_conversation`. It lacks the anchors that the template drops."""
        return _remove_anchors(self._template.render(self._anchored_conversation))

    @cached_property
    def _anchor_positions(self) -> dict[_Anchor, int]:
        """The position of each anchor in `self.text`. This raises if anchors change the rendering."""
        if self._anchored_text.text != self.text:
            raise BadConversation(
                "The chat template hides where the messages are in the rendered text, so the "
                "tokens to train on cannot be found. Give another template with --chat-template."
            )
        self._has_aligned_by_anchors = True
        return self._anchored_text.positions

    def _check_tools_are_shown(self) -> None:
        """Add a fault if the template ignores the list of tools, and no prompt names them all."""
        tools = self._conversation.tools
        if not tools or "tools" in self._template.source:
            return
        prompts = "".join(m.get("content", "") for m in self._messages if m["role"] != "assistant")
        tool_names = re.findall(r"'name': '([^']+)'", repr(tools))
        if not all(name in prompts for name in tool_names):
            self._add_fault("drops the list of tools")

    def _check_messages_are_shown(self) -> None:
        """Add a fault or a notice for each text, reasoning or call that the template leaves out."""
        questions = [i for i, message in enumerate(self._messages) if message["role"] == "user"]
        last_question = max(questions, default=0)
        for index, message in enumerate(self._messages):
            role = message["role"]
            content = message.get("content", "").strip()
            has_only_text = not message.keys() & {"tool_calls", "thinking"}
            if role in ("user", "assistant") and has_only_text and content in self.text:
                continue  # This spares most conversations a second rendering, with anchors.

            dropped_kinds = self._find_dropped_kinds(index)
            if any(kind.startswith(_CALL) for kind in dropped_kinds):
                self._add_fault("drops a tool call")
            if _TEXT in dropped_kinds and content:
                if message.get("tool_calls"):
                    self.notices.add(
                        "The chat template writes a turn's tool calls but leaves out that turn's "
                        "text."
                    )
                else:
                    self._add_fault(f"drops the text of a message from {role!r}")
            if _REASONING in dropped_kinds and index in self._conversation.trained:
                if index > last_question:
                    self._add_fault("drops the reasoning of a trained turn")
                self.notices.add(
                    "The chat template drops the reasoning of the turns before the user's last "
                    "message."
                )

    def _find_dropped_kinds(self, index: int) -> set[str]:
        """Return the kinds of the anchors in the message at `index` that the template drops."""
        anchored_message = repr(self._anchored_conversation.messages[index])
        kinds = {kind for _, kind in _ANCHOR_PATTERN.findall(anchored_message)}
        return {kind for kind in kinds if _Anchor(index, kind) not in self._anchored_text.positions}


@functools.cache
def _compile_marker_pattern(special_pattern: re.Pattern[str]) -> re.Pattern[str]:
    """Return a pattern for a template's markers. Some, such as <think>, are no special tokens."""
    return re.compile(f"{special_pattern.pattern}|{_LOOKS_LIKE_A_MARKER}")


def _add_anchors(message: Message, index: int) -> Message:
    """Return a copy of a message with an anchor in its text, its reasoning and each call's name."""

    def insert_anchor(text: str, kind: str) -> str:
        if not text.strip():
            return text
        place = _find_place_for_anchor(text)
        return text[:place] + _Anchor(index, kind).spell() + text[place:]

    def anchor_name(call_index: int, function: ToolCall) -> ToolCall:
        return function | {"name": insert_anchor(function["name"], f"{_CALL}{call_index}")}

    anchored = dict(message)
    for key in REASONING_KEYS:
        if isinstance(message.get(key), str):
            anchored[key] = insert_anchor(message[key], _REASONING)
    if "content" in message:
        # An answer's content may begin with its reasoning, as "<think>...</think>".
        reasoning, end_tag, text = message["content"].rpartition("</think>")
        if message["role"] == "assistant" and reasoning.replace("<think>", "").strip():
            reasoning = insert_anchor(reasoning, _REASONING)
        anchored["content"] = reasoning + end_tag + insert_anchor(text, _TEXT)
    if message.get("tool_calls"):
        anchored["tool_calls"] = [
            _change_function(call, partial(anchor_name, call_index))
            for call_index, call in enumerate(message["tool_calls"])
        ]
    return anchored


def _find_place_for_anchor(text: str) -> int:
    """Return the position in a text at which an anchor is least likely to change its rendering.

    Templates strip or look for white space, tags and /commands at a text's end, so the position is
    just before those. If the text has nothing else, it is before the trailing white space.
    """
    ending = re.search(r"(\s|<[^<>\s]{1,40}>|(?<!\S)/\w+)*$", text[-200:])
    place = len(text) - len(ending[0]) if ending else len(text)
    if text[:place].strip():
        return place
    return len(text.rstrip())


def _remove_anchors(anchored_text: str) -> _AnchoredText:
    """Take the anchors out of a text, and note where in the remaining text each first stood."""
    # The pattern has two groups, so the pieces are a text, an index, a kind, a text, and so on.
    pieces = _ANCHOR_PATTERN.split(anchored_text)
    texts = pieces[::3]
    positions: dict[_Anchor, int] = {}
    position = 0
    for text_before, index, kind in zip(texts, pieces[1::3], pieces[2::3], strict=False):
        position += len(text_before)
        positions.setdefault(_Anchor(int(index), kind), position)
    return _AnchoredText("".join(texts), positions)
