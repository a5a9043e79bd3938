"""One form of messages, from Alpaca, ShareGPT, OpenAI's, and the layouts of other fine-tuning tools."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from defrag.read.record_layout import EITHER_WAY, turn_mark

Message = dict[str, Any]

_ROLES = {
    "user": ("human",),
    "assistant": ("gpt", "chatgpt", "model", "bot", "bing", "bard"),
    "tool": ("observation", "function", "function_response", "function-response", "tool_response"),
    "call": ("function_call", "function-call", "tool_call"),
    "system": (),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in (role, *names)}
REASONING = ("reasoning_content", "thinking", "reasoning")
_WHOLE_TURNS = "but only whole turns can be left untrained"
_SYSTEM_LEFT_OUT = "field 'system' differs from the system message: keep one of the two"


class BadConversation(Exception):
    """This record cannot be used; others may be."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    #: The numbers of the messages that are trained on.
    trained: list[int]
    tools: Any
    #: Further variables for the template.
    options: Mapping[str, Any]
    faults: tuple[str, ...] = ()

    def completed(self) -> "Conversation":
        """With what some templates insist on: wrapped tools, a content, and ids on calls and results."""
        messages, waiting = [], []
        for number, given in enumerate(self.messages):
            message = {"content": "", **{k: v for k, v in given.items() if k != "tool_calls" or v}}
            if calls := message.get("tool_calls"):
                prefix = f"c{number:04}x"
                waiting = [{"id": f"{prefix}{i:03}", **_wrapped(c)} for i, c in enumerate(calls)]
                message["tool_calls"] = list(waiting)
            elif message["role"] == "tool" and waiting:
                message = {"tool_call_id": waiting.pop(0)["id"], **message}
            messages.append(message)
        tools = self.tools and list(map(_wrapped, self.tools))
        return replace(self, messages=messages, tools=tools)


def conversation(
    parts: Mapping[str, Any], extras: Mapping[str, Any], own_roles: re.Pattern[str]
) -> Conversation:
    """Of `parts`, the last is trained on. `own_roles` are those that the template names itself."""
    if "instruction" in parts:
        lists = [list(_alpaca(parts["instruction"], extras))]
    else:
        lists = [_listed(value, name) for name, value in parts.items()]
    messages: list[Message] = []
    for given in lists:
        first_trained = len(messages)
        for number, turn in enumerate((turn for one in given for turn in _turns(one)), 1):
            _append(messages, _message(turn, number, own_roles), first_trained)
    system = extras.get("system")
    own = [message.get("content") for message in messages if message["role"] == "system"]
    faults = (_SYSTEM_LEFT_OUT,) if system and own and system not in own else ()
    if system and isinstance(system, str) and not own:
        messages = [{"role": "system", "content": system}, *messages]
        first_trained += 1
    trained = [n for n in range(first_trained, len(messages)) if _is_trained(messages[n])]
    options = parsed(extras.get("chat_template_kwargs"), "field 'chat_template_kwargs'") or {}
    tools = parsed(extras.get("tools"), "field 'tools'")
    if not isinstance(options, dict) or not isinstance(tools, list | None):
        raise BadConversation("'tools' must be a list, and 'chat_template_kwargs' an object")
    tools = tools and [parsed(tool, "a tool") for tool in tools]
    return Conversation(messages, trained, tools, options, faults)


def standard_messages(
    given: Conversation, parts: Mapping[str, Any], extras: Mapping[str, Any]
) -> list[Message]:
    """Return the messages as they are where no template keeps a role's own name."""
    roles = [_ROLE_OF.get(message["role"].lower(), message["role"]) for message in given.messages]
    if roles == [message["role"] for message in given.messages]:
        return given.messages
    try:
        return conversation(parts, extras, re.compile("(?!)")).messages
    except BadConversation:
        return [m | {"role": role} for m, role in zip(given.messages, roles, strict=True)]


def parsed(value: Any, name: str) -> Any:
    """Tables often hold lists and objects as JSON text."""
    try:
        return json.loads(value or "null") if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise BadConversation(f"{name} is text, but not valid JSON ({error})") from error


def _alpaca(instruction: Any, extras: Mapping[str, Any]) -> Iterator[Message]:
    history = parsed(extras.get("history"), "field 'history'") or []
    if not _is_list_of(history, list) or any(len(pair) != 2 for pair in history):
        raise BadConversation("field 'history' must be a list of [question, answer] pairs")
    parts = instruction, extras.get("input")
    asked = "\n".join(str(part) for part in parts if part not in (None, ""))
    for question, answer in (*history, (asked, extras.get("output"))):
        yield {"role": "user", "content": question}
        yield {"role": "assistant", "content": answer}


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


def _listed(value: Any, name: str) -> list[Message]:
    if isinstance(value, str) and name in ("prompt", "completion") and not value.startswith("[{"):
        return [{"role": "user" if name == "prompt" else "assistant", "content": value}]
    messages = parsed(value, f"field {name!r}") or []
    if isinstance(messages, list):
        messages = [parsed(one, f"a message of {name!r}") for one in messages]
    if not _is_list_of(messages, dict):
        raise BadConversation(f"field {name!r} must be a list of messages")
    return list(messages)


def _turns(given: Message) -> Iterator[Message]:
    """xtuner's turn holds a question and its answer."""
    message = {key: value for key, value in given.items() if value is not None}
    if "role" in message or "from" in message or "output" not in message:
        yield message
        return
    for key, role in (("system", "system"), ("input", "user")):
        if text := message.pop(key, None):
            yield {"role": role, "content": text}
    yield {"role": "assistant", "content": message.pop("output"), **message}


def _message(given: Message, number: int, own_roles: re.Pattern[str]) -> Message:
    message, name = dict(given), f"message {number}"
    if "from" in message and "role" not in message:
        if (role := _ROLE_OF.get(str(speaker := message.pop("from")).lower())) is None:
            raise BadConversation(f"{name} is from {speaker!r}, no known role")
        said = {"content": message.pop("value")} if "value" in message else {}
        message = {"role": role, **said, **message}
    elif isinstance(role := message.get("role"), str) and not own_roles.fullmatch(role):
        message["role"] = _ROLE_OF.get(role.lower(), role)
    for key in ("train_detail", "training_detail"):
        if message.get(key):
            raise BadConversation(f"{name} has {key!r}, {_WHOLE_TURNS}")
    for key in ("images", "audios", "videos"):
        if message.get(key):
            raise BadConversation(f"{name} has {key!r}, and defrag packs only text")
    if message.get("role") == "call":
        thought, end, calls = "", "", message.get("content")
        if isinstance(calls, str):
            thought, end, calls = calls.rpartition("</think>")
        message.update(role="assistant", content=thought + end, tool_calls=calls, joins=True)
    elif "function_call" in message:
        message.setdefault("tool_calls", message.pop("function_call"))
    if "tool_calls" in message:
        wrap = "joins" in message or "function_call" in given
        message["tool_calls"] = _calls(message["tool_calls"], name, wrap)
    if not isinstance(message.get("content", ""), str):
        message |= _from_parts(message["content"], name, message.get("role") == "tool")
    if (reasoning := next((message[key] for key in REASONING if key in message), None)) is not None:
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    says_something = message.keys() & {"content", "tool_calls", "thinking"}
    if not isinstance(message.get("role"), str) or not says_something:
        raise BadConversation(f"{name} needs a role, and text as its content")
    return message


def _append(messages: list[Message], message: Message, first_trained: int) -> None:
    """A call that has a message of its own belongs to the assistant's turn before it."""
    follows = len(messages) > first_trained and messages[-1]["role"] == "assistant"
    joins = message.pop("joins", False)
    if joins and follows and _is_trained(messages[-1]) == _is_trained(message):
        before = messages.pop()
        calls = [*before.get("tool_calls", ()), *message["tool_calls"]]
        text = before.get("content", "")
        thoughts = {key: before.get(key, "") + message[key] for key in REASONING if key in message}
        message = before | thoughts | {"content": text + message["content"], "tool_calls": calls}
    messages.append(message)


def _calls(value: Any, name: str, wrap: bool) -> list[Message]:
    found, calls = parsed(value, f"{name}'s call") or [], []
    for given in found if isinstance(found, list) else [found]:
        call = parsed(given, f"{name}'s call")
        function = isinstance(call, dict) and parsed(call.get("function", call), f"{name}'s call")
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadConversation(f"{name} has a call without a function's name")
        function = dict(function)
        if "arguments" not in function:
            function["arguments"] = function.pop("parameters", {})  # as Llama 3 writes them
        function["arguments"] = _arguments(function["arguments"])
        call = {**call, "function": function} if "function" in call else function
        calls.append(_wrapped(call) if wrap else call)
    return calls


def _arguments(value: Any) -> Any:
    """A tool may also take free text, such as a program."""
    try:
        found = parsed(value, "")
    except BadConversation:
        return value
    return found if isinstance(found, dict) else {} if found is None else value


def _wrapped(function: Any) -> Any:
    if not isinstance(function, dict) or "function" in function:
        return function
    outer = {key: function[key] for key in ("id",) if key in function}
    inner = {key: value for key, value in function.items() if key not in ("id", "type")}
    return {**outer, "type": "function", "function": inner}


def _from_parts(content: Any, name: str, is_result: bool) -> Message:
    def is_part(part: Any) -> bool:
        kinds = "text", "image", "audio", "video", "file"
        if not isinstance(part, dict) or not any(kind in str(part.get("type")) for kind in kinds):
            return False
        # Without its payload it is a tool's own data, such as an entry of a folder's listing.
        return bool(part.keys() & {str(part["type"]), "text", "content", "url", "source", "data"})

    has_parts = isinstance(content, list) and any(map(is_part, content))
    if isinstance(content, int | float) or (is_result and not has_parts):
        return {"content": json.dumps(content, ensure_ascii=False, default=str)}
    found = {"content": ""}
    for part in content if isinstance(content, list) else [content]:
        part = {"text": part} if isinstance(part, str) else part if isinstance(part, dict) else {}
        if mark := turn_mark(part):
            raise BadConversation(f"{name} has {mark!r} on a part, {_WHOLE_TURNS}")
        kind = str(part.get("type", "text"))
        texts = [part[key] for key in ("text", kind, "content") if isinstance(part.get(key), str)]
        if not texts or not (kind in REASONING or kind.endswith("text")):
            raise BadConversation(f"{name} has a part of type {kind!r}, and defrag packs only text")
        key = "reasoning_content" if kind in REASONING else "content"
        found[key] = found.get(key, "") + texts[0]
    return found


def _is_trained(message: Message) -> bool:
    if message["role"] != "assistant":
        return False
    if (mark := turn_mark(message)) == EITHER_WAY:
        advice = "call it 'train' if true means to train on the turn, or else 'masked'"
        raise BadConversation(f"a turn has {mark!r}, which tools read both ways: {advice}")
    return mark is None
