"""A chat template, and the properties that rendering probe conversations reveals."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from transformers.utils.chat_template_utils import render_jinja_template

from omlx_lite.chat.tokenizer import THINK_END, THINK_START, Tokenizer
from omlx_lite.chat.tools import format_tool_definition
from omlx_lite.errors import RequestError, SetupError, summarize_error
from omlx_lite.sequences import count_common_prefix
from omlx_lite.types import PART_SEPARATOR, Json, Message, Tool, ToolCall

REASONING_EFFORTS = ["minimal", "low", "medium", "high", "xhigh", "max"]
# Qwen's templates do not treat a user message in these tags as a new query.
_SYSTEM_START, _SYSTEM_END = "<tool_response>\ud801", "\ud801</tool_response>"

_SYSTEM, _USER = Message("system", "probe-system"), Message("user", "probe-user")
_TOOL = Tool("probe_tool", "probe", {"type": "object", "properties": {"a": {"type": "string"}}})
_CALL = ToolCall("probe", _TOOL.name, {"a": "b"})
_CHAT = [_USER, Message("assistant", "probe-answer", "probe-reasoning"), Message("user", "next")]
_TOOL_LOOP = [_USER, Message("assistant", "", "probe-reasoning", [_CALL]), Message("tool", "text")]


class ReasoningRetention(NamedTuple):
    """Where the template renders a past turn's reasoning."""

    in_tool_loop: bool
    in_history: bool


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source, self.tokenizer = source, tokenizer
        # With these initial values, `render_text` passes the probes through unchanged.
        self.reads_reasoning_field = self.allows_late_system = True
        self.requires_user = False
        self._probe_kwargs = lru_cache(64)(self._probe_kwargs_json)
        history = self.render_text([_SYSTEM, _USER], [], {}, add_generation_prompt=False)
        self.user_header = self._find_last_header(history.partition(_USER.text)[0])
        self.assistant_header = self._find_assistant_header(history)
        self.reads_reasoning_field = any(self._probe_kwargs_json('{"preserve_thinking": true}')[0])
        text = self._try_render([_SYSTEM, *_CHAT[:2], Message("system", "probe-late"), _CHAT[2]])
        self.allows_late_system = text.find("probe-late") > text.find("probe-answer") >= 0
        self.requires_user = not self._try_render([_SYSTEM])
        on, off = (self.get_retention({"preserve_thinking": value}) for value in (True, False))
        self.supports_preserve_thinking = self.reads_reasoning_field and on != off
        self.supports_tools = _TOOL.name in self._try_render([_USER], [_TOOL])
        self.uses_xml_calls = f"<function={_TOOL.name}>" in self._try_render(_TOOL_LOOP, [_TOOL])
        self.reasoning_efforts = [
            effort
            for effort in REASONING_EFFORTS
            if self._try_render([_USER], (), {"enable_thinking": True, "reasoning_effort": effort})
        ]

    def render_text(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        kwargs: Json,
        add_generation_prompt: bool = True,
    ) -> str:
        """Render the prompt, with the control tokens in all client text escaped."""
        if self.requires_user and not any(message.role == "user" for message in messages):
            start = int(bool(messages) and messages[0].role == "system")
            messages = [*messages[:start], Message("user"), *messages[start:]]
        messages = [part for message in messages for part in _expand_note(message)]
        escape = self.tokenizer.escape_value
        definitions = [format_tool_definition(tool) for tool in tools if not tool.is_deferred]
        try:
            texts, _ = render_jinja_template(
                conversations=[
                    [self._format_message(m, i, kwargs) for i, m in enumerate(messages)]
                ],
                tools=escape(definitions) or None,
                chat_template=self.source,
                add_generation_prompt=add_generation_prompt,
                **(self.tokenizer.special_tokens | escape(kwargs)),
            )
        except Exception as error:
            cause = summarize_error(error)[:300].encode(errors="ignore").decode()
            raise RequestError(f"The chat template failed: {cause}.", param="messages") from error
        text: str = texts[0]
        if not self.allows_late_system:
            header = self.user_header
            text = text.replace(header + _SYSTEM_START, header.replace("user", "system"))
            text = text.replace(_SYSTEM_START, "").replace(_SYSTEM_END, "")
        return text

    def get_retention(self, kwargs: Json) -> ReasoningRetention:
        return self._probe_kwargs(json.dumps(kwargs, sort_keys=True))[0]

    def is_thinking_enabled(self, kwargs: Json) -> bool:
        """Return False if the generation prompt closes the think block."""
        return self._probe_kwargs(json.dumps(kwargs, sort_keys=True))[1]

    def find_nearest_effort(self, effort: str) -> str:
        """Return the closest level that the template accepts, the higher one on a tie."""
        index = REASONING_EFFORTS.index(effort)
        levels = reversed(self.reasoning_efforts or [effort])
        return min(levels, key=lambda level: abs(REASONING_EFFORTS.index(level) - index))

    def clear_memo(self) -> None:
        self._probe_kwargs.cache_clear()
        self.tokenizer.clear_memo()

    def _format_message(self, message: Message, index: int, kwargs: Json) -> Json:
        escape = self.tokenizer.escape_value
        text = escape(message.text)
        if message.role == "system" and index and not self.allows_late_system:
            # Moving it to index 0 would invalidate the cached prefix, so it is rendered with
            # role="user", and `render_text` replaces the header.
            return {"role": "user", "content": _SYSTEM_START + text.strip() + _SYSTEM_END}
        formatted: Json = {"role": message.role, "content": text}
        if message.role == "assistant" and self.reads_reasoning_field:
            formatted["reasoning_content"] = escape(message.reasoning)
        elif message.reasoning and kwargs.get("preserve_thinking") is not False:
            formatted["content"] = (
                f"{THINK_START}\n{escape(message.reasoning)}\n{THINK_END}\n\n{text}"
            )
        if message.tool_calls:
            functions = [{"name": c.name, "arguments": c.arguments} for c in message.tool_calls]
            formatted["tool_calls"] = [
                {"type": "function", "function": f} for f in escape(functions)
            ]
        return formatted

    def _try_render(
        self, messages: list[Message], tools: Sequence[Tool] = (), kwargs: Json | None = None
    ) -> str:
        try:
            return self.render_text(messages, tools, kwargs or {})
        except RequestError:
            return ""

    def _probe_kwargs_json(self, kwargs_json: str) -> tuple[ReasoningRetention, bool]:
        kwargs = json.loads(kwargs_json)
        loop_text, chat_text = (self._try_render(m, (), kwargs) for m in (_TOOL_LOOP, _CHAT))
        retention = ReasoningRetention(*("probe-reasoning" in t for t in (loop_text, chat_text)))
        return retention, THINK_END not in chat_text.rpartition(_CHAT[-1].text)[2]

    def _find_last_header(self, text: str) -> str:
        chunks = self.tokenizer.split_chunks(text)
        is_header = chunks and self.tokenizer.get_leading_control_id(chunks[-1]) is not None
        return chunks[-1] if is_header else ""

    def _find_assistant_header(self, history: str) -> str:
        """Return the common start of the generation prompt and a past assistant turn."""
        prompt = self.render_text([_SYSTEM, _USER], [], {})
        chat = self._try_render([_SYSTEM, _USER, Message("assistant", "probe-answer"), _USER])
        shared = prompt[count_common_prefix(history, prompt) : count_common_prefix(prompt, chat)]
        return self._find_last_header(shared.partition(THINK_START)[0].partition(THINK_END)[0])


def _expand_note(message: Message) -> list[Message]:
    if message.note and message.role in ("user", "system"):
        return [replace(message, text=message.text + PART_SEPARATOR + message.note)]
    return [message, Message("system", message.note)] if message.note else [message]


def load_template(directory: Path, template_path: str | None) -> ChatTemplate:
    """Load a model's tokenizer, with the template at `template_path` or else its own."""
    try:
        tokenizer = Tokenizer(directory)
        source = tokenizer.chat_template
        if template_path:
            source = Path(template_path).read_text("utf-8-sig")
        if not isinstance(source, str):
            raise ValueError("it has no chat template")
        return ChatTemplate(source, tokenizer)
    except Exception as error:
        raise SetupError(
            f"The tokenizer or template for {directory} cannot be used: "
            f"{summarize_error(error)}. Check those files, or set chat_template."
        ) from error
