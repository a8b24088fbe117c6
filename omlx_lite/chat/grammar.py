"""llguidance grammars for an answer: structured output, and forced, strict or restricted calls.

A grammar never covers a think block. Serving attaches it once the block has closed.
"""

import json
import threading
from collections.abc import Sequence

from cachetools import LRUCache
from llguidance import LLMatcher, LLTokenizer

from omlx_lite.chat.output_parser import InitialState
from omlx_lite.chat.schema_normalizer import format_json_rule, normalize_schema
from omlx_lite.chat.tokenizer import CALL_END, CALL_START, THINK_START, Tokenizer
from omlx_lite.chat.xml_grammar import XmlRuleBuilder, expand_branches, get_extra_property_schemas
from omlx_lite.errors import RequestError
from omlx_lite.types import ChatRequest, Json, Tool

_SHARED_RULES = [
    # Where the text is fixed, the model still chooses how to divide it into tokens.
    '%llguidance {"no_forcing": true}',
    r"BLANK: /\n{1,2}/",
    # The parser would accept a call that starts in this text, and no rule would constrain it.
    r"TEXT: /(?s:.+)/ & ~/(?s:.*)(<function=|<\/?tool_call>)(?s:.*)/",
]
_ANY_ARGUMENTS = {"type": "object", "additionalProperties": True}


def requires_grammar(request: ChatRequest) -> bool:
    tools = request.callable_tools
    return (
        request.response_format is not None
        or request.tool_choice == "required"
        or any(tool.is_strict for tool in tools)
        or (request.tool_choice == "auto" and len(tools) < len(request.tools))
    )


class GrammarCompiler:
    def __init__(
        self, tokenizer: Tokenizer, tokenizer_json: str, vocab_size: int, uses_xml: bool
    ) -> None:
        self._control_token_ids, self._uses_xml = tokenizer.control_token_ids, uses_xml
        vocab_size = max(vocab_size, tokenizer.backend.get_vocab_size())
        # Takes seconds for a large vocabulary, so it is built before any request needs it.
        self._tokenizer = LLTokenizer(tokenizer_json, vocab_size, sorted(tokenizer.eos_token_ids))
        self._memo: LRUCache[str, LLMatcher] = LRUCache(8)
        self._memo_lock = threading.Lock()

    def create_matcher(self, request: ChatRequest, initial_state: InitialState) -> LLMatcher:
        """Return a matcher to copy. In the state "undecided", it also accepts `<think>` first."""
        fields = (request.callable_tools, request.tool_choice, request.allows_parallel_calls)
        key = repr((*fields, request.response_format, initial_state))
        with self._memo_lock:
            matcher = self._memo.get(key)
        if matcher is None:
            matcher = self._compile_grammar(request, initial_state)
            with self._memo_lock:
                self._memo[key] = matcher
        return matcher

    def clear_memo(self) -> None:
        with self._memo_lock:
            self._memo.clear()

    def _compile_grammar(self, request: ChatRequest, initial_state: InitialState) -> LLMatcher:
        prefix = "BLANK?" if initial_state == "thinking" else ""
        if initial_state == "undecided" and THINK_START in self._control_token_ids:
            prefix = f"({self._format_tag(THINK_START)} BLANK?)?"
        rules = [*_SHARED_RULES, f"start: {prefix} answer", *self._build_answer_rules(request)]
        matcher = LLMatcher(self._tokenizer, "\n".join(rules), log_level=0)
        matcher.compute_bitmask()  # some errors appear only here
        if matcher.is_error():
            param = "response_format" if request.response_format else "tools"
            cause = matcher.get_error().partition("\n")[0].split("): ", 1)[-1][:300]
            raise RequestError(
                f"The JSON schema in {param} cannot be enforced: {cause}", param=param
            )
        return matcher

    def _build_answer_rules(self, request: ChatRequest) -> list[str]:
        tools, is_forced = request.callable_tools, request.tool_choice == "required"
        rules = self._build_call_rules(tools, is_forced) if tools else []
        call_start = self._format_tag(CALL_START)
        calls = (
            f"{call_start} call" + rf' ("\n" {call_start} call)*' * request.allows_parallel_calls
        )
        if is_forced:
            return [*rules, f"answer: {calls}"]
        if response_format := request.response_format:
            schema = (
                {"type": "object"} if response_format.schema is None else response_format.schema
            )
            rules.append(f"value: {format_json_rule(normalize_schema(schema, 'response_format'))}")
            return [*rules, f"answer: value | {calls}" if tools else "answer: value"]
        if not tools:
            return ["answer: TEXT?"]
        if CALL_START in self._control_token_ids:
            return [*rules, f"answer: (TEXT? {call_start} call)* TEXT?"]
        return [*rules, "answer: (lead call)* TEXT?", f"lead[lazy]: TEXT? {call_start}"]

    def _build_call_rules(self, tools: Sequence[Tool], is_forced: bool) -> list[str]:
        """Return the rule `call`, which starts after `<tool_call>`, and the rules that it uses."""
        call_end, alternatives = self._format_tag(CALL_END), []
        builder = XmlRuleBuilder(call_end)
        rules = builder.rules if self._uses_xml else []
        for index, tool in enumerate(tools):
            is_enforced = is_forced or tool.is_strict
            schema = normalize_schema(
                (tool.parameters or {}) if is_enforced else _ANY_ARGUMENTS, "tools"
            )
            if self._uses_xml:
                head = json.dumps(f"\n<function={tool.name}>\n<")
                alternatives.append(f"{head} ({builder.add_parameters(schema)})")
            else:
                head = json.dumps(f'\n{{"name": "{tool.name}", "arguments": ')
                rules.append(f"arguments_{index}: {_format_arguments_rule(schema)}")
                alternatives.append(f'{head} arguments_{index} "}}\\n" {call_end}')
        return [*rules, "call: " + "\n  | ".join(alternatives)]

    def _format_tag(self, tag: str) -> str:
        token_id = self._control_token_ids.get(tag)
        return json.dumps(tag) if token_id is None else f"<[{token_id}]>"


def _format_arguments_rule(schema: Json) -> str:
    branches = expand_branches(schema, schema)
    has_names = any(part.get("properties") or part.get("required") for b in branches for part in b)
    if has_names or any(map(get_extra_property_schemas, branches)):
        return format_json_rule(schema | {"type": "object"})
    return '"{}"'
