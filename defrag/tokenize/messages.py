"""This module brings the conversations of all fine-tuning layouts into one normal form.

It reads Alpaca, ShareGPT and OpenAI records, and the layouts of other fine-tuning tools. The result
is a list of messages as chat templates expect them, which chat.py then renders. Each message has a
"role", and may have a "content" that is a string, a "reasoning_content" (also under the key
"thinking"), and "tool_calls" whose arguments are parsed. Any other keys are passed on.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from defrag.read.record_layout import AMBIGUOUS_FLAG, find_no_training_flag

Message = dict[str, Any]
#: A call is `{"name": ..., "arguments": ...}`, either bare or wrapped under the key "function".
ToolCall = dict[str, Any]

#: The keys under which a message may hold the model's reasoning.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

# The role "call" is for a tool call that has a message of its own, as in ShareGPT.
_ROLE_SYNONYMS = {
    "user": ("human",),
    "assistant": ("gpt", "chatgpt", "model", "bot", "bing", "bard"),
    "tool": ("observation", "function", "function_response", "function-response", "tool_response"),
    "call": ("function_call", "function-call", "tool_call"),
    "system": (),
}
_STANDARD_ROLES = {name: role for role, names in _ROLE_SYNONYMS.items() for name in (role, *names)}
_PART_TYPES = ("text", "image", "audio", "video", "file")

_ONLY_WHOLE_TURNS = "but only whole turns can be left untrained"
_TWO_SYSTEM_TEXTS = "The field 'system' differs from the system message. Keep only one of the two."


class BadConversation(Exception):
    """One record cannot be used, though the others may be."""


@dataclass(frozen=True)
class Conversation:
    """One conversation in the normal form."""

    messages: list[Message]
    #: The indices of the messages that are trained on.
    trained: list[int]
    #: The descriptions of the tools that the model may call.
    tools: list[Any] | None
    #: Further variables for the chat template, from the record's "chat_template_kwargs".
    template_variables: Mapping[str, Any]
    #: The reasons why this conversation would teach the wrong thing.
    faults: tuple[str, ...] = ()

    def fill_in_defaults(self) -> "Conversation":
        """Return a copy with what strict chat templates insist on.

        Every message gets a content, tools and calls are wrapped as OpenAI wraps them, and each call
        shares an id with its result. An empty list of calls is removed.
        """
        messages = []
        unanswered_calls: list[ToolCall] = []
        for index, original in enumerate(self.messages):
            message = {"content": "", **original}
            if message.get("tool_calls"):
                message["tool_calls"] = [
                    {"id": f"c{index:04}x{number:03}", **_wrap_function(call)}
                    for number, call in enumerate(message["tool_calls"])
                ]
                unanswered_calls = list(message["tool_calls"])
            else:
                message.pop("tool_calls", None)
                if message["role"] == "tool" and unanswered_calls:
                    message = {"tool_call_id": unanswered_calls.pop(0)["id"], **message}
            messages.append(message)
        tools = None if self.tools is None else [_wrap_function(tool) for tool in self.tools]
        return replace(self, messages=messages, tools=tools)


def parse_conversation(
    record: Mapping[str, Any], fields: tuple[str, ...], kept_roles: Collection[str]
) -> Conversation:
    """Return the conversation in a record, or raise BadConversation.

    `fields` name the record's lists of messages in order, or just Alpaca's "instruction". Only
    answers in the last of them are trained on. A role that is among the `kept_roles`, because the
    chat template knows it by that name, is not replaced by its standard name.
    """
    if "instruction" in fields:
        turn_lists = [_read_alpaca_turns(record)]
    else:
        turn_lists = [_read_turns(record[name], name) for name in fields]

    messages: list[Message] = []
    for turns in turn_lists:
        first_trainable = len(messages)
        messages += _normalize_turns(turns, kept_roles)

    system_field = record.get("system")
    system_texts = [message.get("content") for message in messages if message["role"] == "system"]
    faults: tuple[str, ...] = ()
    if system_field and system_texts and system_field not in system_texts:
        faults = (_TWO_SYSTEM_TEXTS,)
    if system_field and isinstance(system_field, str) and not system_texts:
        messages.insert(0, {"role": "system", "content": system_field})
        first_trainable += 1
    trained = [i for i in range(first_trainable, len(messages)) if _is_trained(messages[i])]

    variables = (
        _parse_json(record.get("chat_template_kwargs"), "The field 'chat_template_kwargs'") or {}
    )
    tools = _parse_json(record.get("tools"), "The field 'tools'")
    if not isinstance(variables, dict) or not isinstance(tools, list | None):
        raise BadConversation(
            "The field 'tools' must be a list, and the field 'chat_template_kwargs' must be an "
            "object."
        )
    if tools:
        tools = [_parse_json(tool, "A tool in the field 'tools'") for tool in tools]
    return Conversation(messages, trained, tools, variables, faults)


def standardize_roles(
    conversation: Conversation, record: Mapping[str, Any], fields: tuple[str, ...]
) -> list[Message]:
    """Return the messages as `parse_conversation` gives them when it keeps no role's own name.

    Unlike `conversation.messages`, the result does not depend on the chat template.
    """
    messages = conversation.messages
    roles = [message["role"] for message in messages]
    standard_roles = [_STANDARD_ROLES.get(role.lower(), role) for role in roles]
    if standard_roles == roles:
        return messages
    try:  # The role also decides how a message's content is read.
        return parse_conversation(record, fields, kept_roles=()).messages
    except BadConversation:
        pairs = zip(messages, standard_roles, strict=True)
        return [message | {"role": role} for message, role in pairs]


def _parse_json(value: Any, description: str) -> Any:
    """Parse a string as JSON, since tables often hold lists and objects so. Pass other values on."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value or "null")
    except (ValueError, RecursionError) as error:
        raise BadConversation(f"{description} is text, but not valid JSON ({error}).") from error


def _is_list_of(value: Any, item_type: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, item_type) for item in value)


def _read_alpaca_turns(record: Mapping[str, Any]) -> list[Message]:
    """Return the turns of an Alpaca record: its history, then its instruction and its output."""
    history = _parse_json(record.get("history"), "The field 'history'") or []
    if not _is_list_of(history, list) or any(len(pair) != 2 for pair in history):
        raise BadConversation("The field 'history' must be a list of [question, answer] pairs.")
    question_parts = (record["instruction"], record.get("input"))
    last_question = "\n".join(str(part) for part in question_parts if part not in (None, ""))
    turns = []
    for question, answer in (*history, (last_question, record.get("output"))):
        turns.append({"role": "user", "content": question})
        turns.append({"role": "assistant", "content": answer})
    return turns


def _read_turns(value: Any, field_name: str) -> list[Message]:
    """Return the turns in one field. A prompt or a completion may also be the text of one turn."""
    is_plain_text = isinstance(value, str) and not value.startswith("[{")
    if is_plain_text and field_name == "prompt":
        return [{"role": "user", "content": value}]
    if is_plain_text and field_name == "completion":
        return [{"role": "assistant", "content": value}]
    turns = _parse_json(value, f"The field {field_name!r}") or []
    if isinstance(turns, list):
        turns = [_parse_json(turn, f"A message in the field {field_name!r}") for turn in turns]
    if not _is_list_of(turns, dict):
        raise BadConversation(f"The field {field_name!r} must be a list of messages.")
    return list(turns)


def _normalize_turns(turns: list[Message], kept_roles: Collection[str]) -> list[Message]:
    """Return the messages of one list of turns in the normal form.

    A call that has a message of its own is merged into the assistant's message before it, if both
    are trained on or neither is.
    """
    raw_messages = [message for turn in turns for message in _split_turn(turn)]
    messages: list[Message] = []
    for number, raw_message in enumerate(raw_messages, start=1):
        description = f"Message {number}"
        message = _normalize_role(raw_message, description, kept_roles)
        is_call = message.get("role") == "call"
        message = _normalize_body(message, description)
        follows_answer = len(messages) > 0 and messages[-1]["role"] == "assistant"
        if is_call and follows_answer and _is_trained(messages[-1]) == _is_trained(message):
            messages[-1] = _merge_call(messages[-1], message)
        else:
            messages.append(message)
    return messages


def _split_turn(turn: Message) -> Iterator[Message]:
    """Yield a turn's messages without their null values.

    A turn is normally one message, but one of xtuner's holds a system text, a question and an answer.
    """
    message = {key: value for key, value in turn.items() if value is not None}
    if "role" in message or "from" in message or "output" not in message:
        yield message
        return
    for key, role in (("system", "system"), ("input", "user")):
        text = message.pop(key, None)
        if text:
            yield {"role": role, "content": text}
    answer = message.pop("output")
    yield {"role": "assistant", "content": answer, **message}


def _normalize_role(raw_message: Message, description: str, kept_roles: Collection[str]) -> Message:
    """Return a copy with a standard role. ShareGPT's "from" and "value" become role and content."""
    message = dict(raw_message)
    if "from" in message and "role" not in message:
        speaker = message.pop("from")
        role = _STANDARD_ROLES.get(str(speaker).lower())
        if role is None:
            raise BadConversation(
                f"{description} is from {speaker!r}, which is no known role. Use a role such as "
                "'user', 'assistant', 'system' or 'tool'."
            )
        renamed: Message = {"role": role}
        if "value" in message:
            renamed["content"] = message.pop("value")
        return renamed | message
    role = message.get("role")
    if isinstance(role, str) and role not in kept_roles:
        message["role"] = _STANDARD_ROLES.get(role.lower(), role)
    return message


def _normalize_body(message: Message, description: str) -> Message:
    """Return the message with its calls, content and reasoning in the normal form, or raise."""
    for key in ("train_detail", "training_detail"):
        if message.get(key):
            raise BadConversation(f"{description} has the key {key!r}, {_ONLY_WHOLE_TURNS}.")
    for key in ("images", "audios", "videos"):
        if message.get(key):
            raise BadConversation(f"{description} has {key!r}, but defrag packs only text.")

    message = _normalize_calls(message, description)
    if not isinstance(message.get("content", ""), str):
        is_tool_result = message.get("role") == "tool"
        message |= _flatten_content(message["content"], description, is_tool_result=is_tool_result)
    reasoning = next((message[key] for key in REASONING_KEYS if key in message), None)
    if reasoning is not None:  # Templates read it under one of these two keys.
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}

    says_something = message.keys() & {"content", "tool_calls", "thinking"}
    if not isinstance(message.get("role"), str) or not says_something:
        raise BadConversation(f"{description} needs a role, and text as its content.")
    return message


def _normalize_calls(message: Message, description: str) -> Message:
    """Return a copy whose tool calls, however they were written, are a list under "tool_calls"."""
    message = dict(message)
    # Calls that came in another form are wrapped. Those under "tool_calls" keep the form they have.
    wrap = False
    if message.get("role") == "call":
        calls = message.get("content")
        thought = ""
        if isinstance(calls, str):
            thought, end_tag, calls = calls.rpartition("</think>")
            thought += end_tag
        message.update(role="assistant", content=thought, tool_calls=calls)
        wrap = True
    elif "function_call" in message:  # This is the older form of OpenAI's API.
        message.setdefault("tool_calls", message.pop("function_call"))
        wrap = True

    if "tool_calls" in message:
        calls = _parse_json(message["tool_calls"], f"{description}'s tool call") or []
        if not isinstance(calls, list):
            calls = [calls]
        calls = [_parse_call(call, description) for call in calls]
        message["tool_calls"] = [_wrap_function(call) for call in calls] if wrap else calls
    return message


def _parse_call(raw_call: Any, description: str) -> ToolCall:
    """Return one call, bare or wrapped as it came, with its arguments parsed."""
    call = _parse_json(raw_call, f"{description}'s tool call")
    function = None
    if isinstance(call, dict):
        function = _parse_json(call.get("function", call), f"{description}'s tool call")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadConversation(f"{description} has a tool call that does not name its function.")
    function = dict(function)
    if "arguments" not in function:
        function["arguments"] = function.pop("parameters", {})  # Llama 3 uses this name.
    function["arguments"] = _parse_arguments(function["arguments"])
    return {**call, "function": function} if "function" in call else function


def _parse_arguments(arguments: Any) -> Any:
    """Return a call's arguments as a dict if they are one. A tool may also take free text."""
    try:
        parsed = _parse_json(arguments, "")
    except BadConversation:
        return arguments
    if parsed is None:
        return {}
    return parsed if isinstance(parsed, dict) else arguments


def _wrap_function(function: Any) -> Any:
    """Put a bare call or tool in OpenAI's form: `{"type": "function", "function": {...}}`."""
    if not isinstance(function, dict) or "function" in function:
        return function
    outer = {"id": function["id"]} if "id" in function else {}
    inner = {key: value for key, value in function.items() if key not in ("id", "type")}
    return {**outer, "type": "function", "function": inner}


def _merge_call(answer: Message, call_message: Message) -> Message:
    """Return the assistant's message with the text, reasoning and calls of the next appended."""
    merged = dict(answer)
    for key in REASONING_KEYS:
        if key in call_message:
            merged[key] = answer.get(key, "") + call_message[key]
    merged["content"] = answer.get("content", "") + call_message["content"]
    merged["tool_calls"] = [*answer.get("tool_calls", ()), *call_message["tool_calls"]]
    return merged


def _flatten_content(content: Any, description: str, *, is_tool_result: bool) -> dict[str, str]:
    """Turn a content that is not a string into a "content" and perhaps a "reasoning_content".

    A number, or a tool's structured result, becomes JSON text. Anything else must be parts of text
    or of reasoning, which are joined.
    """
    has_parts = isinstance(content, list) and any(map(_is_content_part, content))
    if isinstance(content, int | float) or (is_tool_result and not has_parts):
        return {"content": json.dumps(content, ensure_ascii=False, default=str)}

    flattened = {"content": ""}
    parts = content if isinstance(content, list) else [content]
    for part in parts:
        if isinstance(part, str):
            part = {"text": part}
        elif not isinstance(part, dict):
            part = {}
        mark = find_no_training_flag(part)
        if mark:
            raise BadConversation(
                f"{description} has {mark!r} on a part of its content, {_ONLY_WHOLE_TURNS}."
            )
        part_type = str(part.get("type", "text"))
        is_reasoning = part_type in REASONING_KEYS
        text_keys = ("text", part_type, "content")
        texts = [part[key] for key in text_keys if isinstance(part.get(key), str)]
        if not texts or not (is_reasoning or part_type.endswith("text")):
            problem = f"{description} has a part of type {part_type!r}"
            raise BadConversation(f"{problem}, but defrag packs only text.")
        key = "reasoning_content" if is_reasoning else "content"
        flattened[key] = flattened.get(key, "") + texts[0]
    return flattened


def _is_content_part(item: Any) -> bool:
    """Return whether an item of a list is a typed part of a message, such as a text or an image."""
    if not isinstance(item, dict):
        return False
    item_type = str(item.get("type"))
    if not any(part_type in item_type for part_type in _PART_TYPES):
        return False
    # Without a payload it is a tool's own data, such as an entry in the listing of a folder.
    return bool(item.keys() & {item_type, "text", "content", "url", "source", "data"})


def _is_trained(message: Message) -> bool:
    """Return whether a message is the assistant's, and has no mark against training on it."""
    if message["role"] != "assistant":
        return False
    mark = find_no_training_flag(message)
    if mark == AMBIGUOUS_FLAG:
        raise BadConversation(
            f"A turn has the key {mark!r}, which fine-tuning tools read both ways. Rename it to "
            "'train' if true means to train on the turn, or else to 'masked'."
        )
    return mark is None
