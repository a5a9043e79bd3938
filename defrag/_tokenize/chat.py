"""A chat template, rendered as transformers renders it."""

import functools
import json
import re
from collections.abc import Callable
from datetime import date
from typing import Any

from .._folder.manifest import Chat
from .._support.errors import DefragError
from .messages import BadConversation, Conversation, Message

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
