"""Normalizing messages, so that every client's form of a history renders the same prompt."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import takewhile

from omlx_lite.chat.tokenizer import THINK_END, THINK_START
from omlx_lite.errors import RequestError
from omlx_lite.json_codec import format_json, parse_json
from omlx_lite.types import PART_SEPARATOR, Json, Message, ToolCall

# Claude Code starts its system prompt with this line, which differs between conversations.
_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header:[^\n]*\n*")


def normalize_messages(messages: Sequence[Message]) -> list[Message]:
    """Merge leading system messages, extract inline reasoning, and order tool results."""
    _check_media(messages)
    leading = list(takewhile(lambda message: message.role == "system", messages))
    system_text = _merge_system_texts(message.text for message in leading)
    system_parts = [_merge_system_texts("".join(m.parts) or m.text for m in leading)]
    normalized = [Message("system", system_text, parts=system_parts)] if system_text else []
    earlier_calls: dict[str, ToolCall] = {}
    calls: Sequence[ToolCall] = ()
    following: list[Message] = []
    for message in messages[len(leading) :]:
        if message.role == "assistant":
            message = _extract_reasoning(message)
        if message.role != "assistant" or is_empty_turn(message):
            following.append(message)
            continue
        normalized += [*_order_results(following, calls, earlier_calls), message]
        earlier_calls |= {call.id: call for call in message.tool_calls}
        calls, following = message.tool_calls, []
    return normalized + _order_results(following, calls, earlier_calls)


def is_empty_turn(message: Message) -> bool:
    has_content = message.text or message.reasoning or message.tool_calls
    return message.role == "assistant" and not has_content


def parse_arguments(arguments: object) -> Json:
    """Parse a past call's arguments. Invalid ones are wrapped, or every later turn would fail."""
    try:
        value = parse_json(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"arguments": arguments}


def _check_media(messages: Sequence[Message]) -> None:
    """Refuse a user's new attachment. In a tool loop a 400 would end the agent's run."""
    new_messages = takewhile(lambda message: message.role != "assistant", reversed(messages))
    inputs = [message for message in new_messages if message.role != "system"]
    if inputs and inputs[0].has_media and all(message.role == "user" for message in inputs):
        raise RequestError(
            "The last user message has a binary file, or an image for a model that is text only.",
            param="messages",
        )


def _merge_system_texts(texts: Iterable[str]) -> str:
    texts = (text if index else _BILLING_LINE.sub("", text) for index, text in enumerate(texts))
    return PART_SEPARATOR.join(text for text in texts if text.strip())


def _extract_reasoning(message: Message) -> Message:
    text, reasoning = message.text, message.reasoning.strip()
    if (inline_text := text.lstrip()).startswith(THINK_START):
        inline_text = inline_text.removeprefix(THINK_START)
        # Reasoning may quote the tag, so prefer one on a line of its own.
        end_tag = f"\n{THINK_END}" if f"\n{THINK_END}\n" in inline_text + "\n" else THINK_END
        inline_reasoning, _, answer = inline_text.partition(end_tag)
        if reasoning in ("", inline_reasoning.strip()):
            text, reasoning = answer.lstrip("\n"), inline_reasoning.strip()
    return replace(message, text=text if text.strip() else "", reasoning=reasoning)


def _order_results(
    messages: list[Message], calls: Sequence[ToolCall], earlier_calls: dict[str, ToolCall]
) -> list[Message]:
    """Put the tool results among `messages` in the order of `calls`: templates show no ids."""
    results = [message for message in messages if message.role == "tool"]
    if not results:
        return messages
    indices: defaultdict[tuple[str, str], deque[int]] = defaultdict(deque)
    for index, call in enumerate(calls):
        for key in ((call.id, ""), ("", call.name), ("", "")):
            indices[key].append(index)
    has_ids, answers, unmatched = any(call.id for call in calls), dict[int, Message](), []
    # Results with an id go first, so that one without cannot take their call.
    for result in sorted(results, key=lambda r: (not r.tool_call_id, not r.tool_name)):
        call_id = result.tool_call_id if has_ids else ""
        candidates = indices[call_id, "" if call_id else result.tool_name]
        while candidates and candidates[0] in answers:
            candidates.popleft()
        if candidates:
            answers[candidates[0]] = result
        else:
            unmatched.append(_label_result(result, earlier_calls.get(result.tool_call_id)))
    missing = Message("tool", "[no result]", index=results[0].index)
    ordered = [*(answers.get(index, missing) for index in range(len(calls))), *unmatched]
    start = messages.index(results[0])
    return [*messages[:start], *ordered, *(m for m in messages[start:] if m.role != "tool")]


def _label_result(result: Message, call: ToolCall | None) -> Message:
    if not (subject := result.tool_call_id or result.tool_name):
        return result
    label = f"the call {call.name} {format_json(call.arguments)}" if call else f"call {subject}"
    return replace(result, text=f"[result of {label}]\n{result.text}")
