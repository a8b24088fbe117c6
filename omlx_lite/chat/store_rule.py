"""The store rule: a turn's output is cached only if the next prompt can reuse it."""

from omlx_lite.chat.template import ReasoningRetention


def should_store_output(
    *,
    has_reasoning: bool,
    ends_in_tool_call: bool,
    cache_reasoning_output: bool | None,
    preserve_thinking: bool | None,
    retention: ReasoningRetention,
) -> bool:
    """`has_reasoning`: the prompt or the model opened a think block."""
    if not has_reasoning:
        return True
    if cache_reasoning_output is not None:
        return cache_reasoning_output
    if ends_in_tool_call and retention.in_tool_loop:
        return True
    return preserve_thinking is not False and retention.in_history
