"""A chat template, rendered as transformers renders it.

Find the trained turns in a conversation's text, and what its template has left out.

Without generation marks, a turn runs from the end of the prompt that asks for it to the end of the
text that stops after it. Templates write earlier turns anew once others follow, so those two need
not be prefixes of the whole. They are then lined up with it at anchors: words put into each message.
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
from typing import Any

from defrag.folder.manifest import Chat
from defrag.support.errors import DefragError
from defrag.tokenize.messages import REASONING, BadConversation, Conversation, Message

# Around the text of a generation block, when those are asked for.
OPENS, CLOSES = "\ue0f1", "\ue0f2"
_PROBE = "Probe"


class ChatTemplate:
    def __init__(self, source: str, chat: Chat) -> None:
        self.source, self._template = source, _compiled(source)
        self.has_marks = bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", source))
        self._variables: dict[str, object] = {"documents": None, **chat["variables"]}
        if "date" in chat:
            self._variables["strftime_now"] = date.fromisoformat(chat["date"]).strftime
        self._as_parts = self._as_text = False
        question = {"role": "user", "content": "Question"}
        answer: Message = {"role": "assistant", "content": _PROBE}
        # Templates of models that also see images may take only lists of parts.
        self._as_parts = _PROBE not in self._probed(question, answer)
        self._as_parts = self._as_parts and _PROBE in self._probed(question, answer)
        before, _, after = self._probed(question, answer).rpartition(_PROBE)
        #: What follows an answer that is the last message; and whether a prompt comes unasked.
        self.after_answer, self.always_prompts = after, before == self._probed(question)
        function = {"name": "f", "arguments": {_PROBE: 1}}
        call = {"type": "function", "id": "123456789", "function": function}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        # Some join the arguments to a string, which fails, or prints them as Python does.
        self._as_text = not re.search(f"(?<!'){_PROBE}", self._probed(question, answer))
        self._as_text = self._as_text and _PROBE in self._probed(question, answer)

    def _probed(self, *messages: Message) -> str:
        try:
            return self.text(Conversation(list(messages), [], None, {}))
        except BadConversation:  # a record that meets the same fault reports it
            return ""

    def accepted(self, conversation: Conversation) -> tuple[Conversation, str]:
        """As it is if the template takes that, and otherwise completed; and its text."""
        try:
            return conversation, self.text(conversation)
        except BadConversation:
            if (completed := conversation.completed()) == conversation:
                raise
            return completed, self.text(completed)

    def text(self, conversation: Conversation, prompt: bool = False, marked: bool = False) -> str:
        messages = conversation.messages
        if self._as_parts or self._as_text:
            messages = list(map(self._adapted, messages))
        given = {**self._variables, "tools": conversation.tools, **conversation.options}
        given |= {"messages": messages, "add_generation_prompt": prompt, "defrag_marks": marked}
        try:
            return str(self._template.render(given))
        except Exception as error:  # a template is a program, and may raise anything
            raise BadConversation(f"the chat template refuses it ({error})") from error

    def _adapted(self, message: Message) -> Message:
        if self._as_parts and "content" in message:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        if self._as_text and message.get("tool_calls"):
            calls = [with_function(call, _arguments_as_text) for call in message["tool_calls"]]
            message = message | {"tool_calls": calls}
        return message


def with_function(call: Message, changed: Callable[[Message], Message]) -> Message:
    return call | {"function": changed(call["function"])} if "function" in call else changed(call)


def _arguments_as_text(function: Message) -> Message:
    given = function["arguments"]
    return function | {"arguments": given if isinstance(given, str) else _to_json(given)}


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.lru_cache(maxsize=4)
def _compiled(source: str) -> Any:
    import jinja2
    import jinja2.ext
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(jinja2.ext.Extension):
        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            line = next(parser.stream).lineno
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            block = self.call_method("_block", [jinja2.nodes.Name("defrag_marks", "load")])
            return jinja2.nodes.CallBlock(block, [], [], body, lineno=line)

        def _block(self, asked: bool, caller: Callable[[], str]) -> str:
            return f"{OPENS}{caller()}{CLOSES}" if asked else caller()

    def refuse(message: str) -> None:
        raise jinja2.TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=refuse)
    try:
        return environment.from_string(source)
    except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
        raise DefragError(f"the chat template is not valid ({error})") from error


Stretch = tuple[int, int]
# Where in a text each anchor first stands, by its message's number and its kind.
Places = dict[tuple[int, str], int]

_NO_END = "puts no end marker after a trained turn, so the model cannot learn to stop"
# In the text, the reasoning or a call of the message with that number.
_ANCHOR = re.compile(r"Qz(\d+)(t|r|c\d+)zQ")
_LIKE_A_MARKER = r"<[^<>\s]{1,40}>|\[/?[A-Z_]{3,20}\]"


class Turns:
    def __init__(
        self, template: ChatTemplate, given: Conversation, special: re.Pattern[str]
    ) -> None:
        self._template, self._special = template, special
        self._marker = _markers(special)
        self._conversation, self.text = template.accepted(given)
        self._messages = self._conversation.messages
        #: Why it would teach the wrong thing; and what the template leaves out by design.
        self.faults, self.notices = list(given.faults), set[str]()
        self._unended = set[int]()

    def stretches(self) -> list[Stretch]:
        trained = self._conversation.trained
        self._find_dropped()
        answers = [n for n, message in enumerate(self._messages) if message["role"] == "assistant"]
        # One mark may cover two answers in a row, of which only one is trained.
        in_a_row = [(a, b) for a, b in pairwise(answers) if b == a + 1]
        are_apart = all((a in trained) == (b in trained) for a, b in in_a_row)
        if not (self._template.has_marks and are_apart and (marks := self._marks())):
            found = [stretch for number in trained for stretch in self._turn(number)]
            if any(start == end for start, end in found):
                self._blame("leaves nothing of a trained turn")
            if trained and self._unended.issuperset(trained):
                self._blame(_NO_END)
            return found
        if answers == trained:
            return marks
        own = {number: self._turn(number) for number in answers}

        def owner(mark: Stretch) -> int:
            """The turn that it overlaps most, or else lies nearest to."""
            return max(own, key=lambda n: max(min(mark[1], b) - max(mark[0], a) for a, b in own[n]))

        return [mark for mark in marks if answers and owner(mark) in trained]

    def _blame(self, fault: str) -> None:
        advice = "give another with --chat-template, mend the record, or pass --on-error skip"
        self.faults.append(f"the chat template {fault}: {advice}")

    def _marks(self) -> list[Stretch]:
        """None of them, if marking changes the text."""
        marked = self._template.text(self._conversation, marked=True)
        pieces = re.split(f"[{OPENS}{CLOSES}]", marked)
        if "".join(pieces) != self.text:
            return []
        edges = list(accumulate(map(len, pieces[:-1])))
        return [(a, b) for a, b in zip(edges[::2], edges[1::2], strict=False) if a < b]

    def _turn(self, number: int) -> list[Stretch]:
        start, end = self._start(number), self._end(number)
        if "_anchors" not in vars(self):  # both were prefixes, so nothing else lies between
            return [(start, max(start, end))]
        hidden = f"the chat template hides where message {number + 1} is"
        if end <= start and any(owner == number for owner, _ in self._anchors):
            raise BadConversation(hidden)
        inside = {key[0] for key, place in self._anchors.items() if start < place < end}
        if inside <= {number}:
            return [(start, max(start, end))]
        # The template puts the results of the turn's calls between those and its text.
        message = self._messages[number]
        is_thought_only = message.get("content", "").rstrip().endswith("</think>")
        text_at = self._anchors.get((number, "r" if is_thought_only else "t"))
        if text_at is None or not message.get("tool_calls"):
            raise BadConversation(hidden)
        text_at -= len(_split(message["content"].strip())[0])
        return [(start, self._end(number, message | {"content": ""})), (text_at, end)]

    def _start(self, number: int) -> int:
        stand_in = {"role": "assistant", "content": "\0"}
        if not number:  # there is no prompt: it starts where it first differs from another answer
            other = replace(self._conversation, messages=[stand_in, *self._messages[1:]])
            return self._at_marker(len(commonprefix([self._template.text(other), self.text])))
        place, _ = self._lined_up(number, True)
        # Without a prompt, only a stand-in shows where an answer would begin.
        if "add_generation_prompt" not in self._template.source:
            place, _ = self._lined_up(number + 1, False, stand_in)
        return place

    @cached_property
    def _trailer(self) -> str:
        """The prompt for a further answer, from a template that always adds one."""
        after = self._template.after_answer
        end = self._template.always_prompts and self._marker.search(after)
        return after[end.end() :] if end else ""

    def _end(self, number: int, stand_in: Message | None = None) -> int:
        place, unmatched = self._lined_up(number + 1, False, stand_in)
        end = len(self.text[:place].rstrip())
        following = self._marker.match(self.text, len(self.text) - len(self.text[place:].lstrip()))
        message = self._messages[number]
        own = message.get("content", "").strip()
        ends_in_text = self.text.endswith(own, 0, end) if own else not message.get("tool_calls")
        if not self._template.after_answer.strip():  # the next role's marker stops the model
            if following and self._special.match(following[0]):
                return following.end()
            if ends_in_text or message.get("tool_calls"):
                self._unended.add(number)
            return end
        is_closed = any(  # a tag at the end of the answer's own text closes nothing
            found.end() == end and (not ends_in_text or found[0] in self._template.after_answer)
            for found in self._marker.finditer(self.text, max(end - 64, 0), end)
        )
        # A turn that others follow may end in another marker than a last one.
        return following.end() if unmatched and following and not is_closed else end

    def _lined_up(self, stop: int, prompt: bool, last: Message | None = None) -> tuple[int, bool]:
        """How far the text of the first messages reaches in the whole, and whether some of it is left over."""
        if stop == len(self._messages) and not last:
            return len(self.text.removesuffix(self._trailer)), False

        def partial_text(whole: Conversation) -> str:
            messages = [*whole.messages[: stop - 1], last] if last else whole.messages[:stop]
            text = self._template.text(replace(whole, messages=messages), prompt)
            return text if prompt else text.removesuffix(self._trailer)

        if self.text.startswith(part := partial_text(self._conversation)):
            return len(part), False
        if last and not last["content"]:
            last = last | {"tool_calls": self._anchored.messages[stop - 1]["tool_calls"]}
        # The two are compared from the last anchor on that both have.
        rest, own = _without_anchors(partial_text(self._anchored))
        place = 0
        if shared := [anchor for anchor in own if anchor in self._anchors]:
            place, rest = self._anchors[shared[-1]], rest[own[shared[-1]] :]
        common = len(commonprefix([rest, self.text[place : place + len(rest)]]))
        return self._at_marker(place + common), bool(rest[common:].strip())

    def _at_marker(self, place: int) -> int:
        """Two different markers may begin alike."""
        for found in self._marker.finditer(self.text, max(place - 64, 0), place + 64):
            if found.start() < place < found.end():
                return found.start()
        return place

    @cached_property
    def _anchored(self) -> Conversation:
        """An empty result gets an anchor too, unless the template then writes it differently."""
        messages = [_with_anchors(*pair) for pair in enumerate(self._messages)]
        filled = [
            message | {"content": f"{message['content']}Qz{number}tzQ"}
            if message["role"] == "tool" and not message.get("content", "none").strip()
            else message
            for number, message in enumerate(messages)
        ]
        whole = replace(self._conversation, messages=filled)
        if filled == messages or _ANCHOR.sub("", self._template.text(whole)) == self.text:
            return whole
        return replace(whole, messages=messages)

    @cached_property
    def _anchored_text(self) -> tuple[str, Places]:
        return _without_anchors(self._template.text(self._anchored))

    @cached_property
    def _anchors(self) -> Places:
        """One that the template drops is not there."""
        text, places = self._anchored_text
        if text != self.text:
            raise BadConversation("the chat template hides where its messages are")
        return places

    def _find_dropped(self) -> None:
        if self._conversation.tools and "tools" not in self._template.source:
            told = "".join(m.get("content", "") for m in self._messages if m["role"] != "assistant")
            names = re.findall(r"'name': '([^']+)'", repr(self._conversation.tools))
            if not all(name in told for name in names):
                self._blame("drops the list of tools")
        asked = max((n for n, m in enumerate(self._messages) if m["role"] == "user"), default=0)
        for number, message in enumerate(self._messages):
            text, role = message.get("content", ""), message["role"]
            is_plain = not message.keys() & {"tool_calls", "thinking"}
            if role in ("user", "assistant") and is_plain and text.strip() in self.text:
                continue
            kinds = {found[2] for found in _ANCHOR.finditer(repr(self._anchored.messages[number]))}
            dropped = {kind for kind in kinds if (number, kind) not in self._anchored_text[1]}
            if any(kind[0] == "c" for kind in dropped):
                self._blame("drops a tool call")
            if "t" in dropped and text.strip() and message.get("tool_calls"):
                self.notices.add("the chat template writes a turn's calls without its text")
            elif "t" in dropped and text.strip():
                self._blame(f"drops the text of a message from {role!r}")
            if "r" in dropped and number in self._conversation.trained:
                if number > asked:
                    self._blame("drops the reasoning of a trained turn")
                self.notices.add("the chat template drops the reasoning before the last question")


@functools.cache
def _markers(special: re.Pattern[str]) -> re.Pattern[str]:
    """Some of a template's markers, such as <think>, are no special tokens."""
    return re.compile(f"{special.pattern}|{_LIKE_A_MARKER}")


def _without_anchors(text: str) -> tuple[str, Places]:
    pieces, places, place = _ANCHOR.split(text), Places(), 0
    for before, number, kind in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=False):
        place += len(before)
        places.setdefault((int(number), kind), place)
    return "".join(pieces[::3]), places


def _with_anchors(number: int, message: Message) -> Message:
    def anchored(text: str, kind: str) -> str:
        return f"Qz{number}{kind}zQ".join(_split(text)) if text.strip() else text

    def named(index: int, function: Message) -> Message:
        return function | {"name": anchored(function["name"], f"c{index}")}

    changed = dict(message)
    for key in REASONING:
        if isinstance(message.get(key), str):
            changed[key] = anchored(message[key], "r")
    if "content" in message:
        thought, end, text = message["content"].rpartition("</think>")
        if message["role"] == "assistant" and thought.replace("<think>", "").strip():
            thought = anchored(thought, "r")
        changed["content"] = thought + end + anchored(text, "t")
    if calls := message.get("tool_calls"):
        changed["tool_calls"] = [with_function(c, partial(named, i)) for i, c in enumerate(calls)]
    return changed


def _split(text: str) -> tuple[str, str]:
    """Where an anchor disturbs least: after the last character that is no space, tag or /command."""
    ending = re.search(r"(\s|<[^<>\s]{1,40}>|(?<!\S)/\w+)*$", text[-200:])
    place = len(text) - len(ending[0] if ending else "")
    place = place if text[:place].strip() else len(text.rstrip())
    return text[:place], text[place:]
