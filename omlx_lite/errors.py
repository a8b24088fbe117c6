"""Exceptions whose messages reach users."""


class SetupError(Exception):
    """An option, file or download is invalid. The message is one line: the cause and the fix."""


class RequestError(Exception):
    """A request cannot be served. Each protocol serializes this in its own format."""

    def __init__(
        self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


class ContextOverflowError(RequestError):
    def __init__(self, num_tokens: int, max_tokens: int, advice: str = "") -> None:
        # Clients match this message to decide when to compact a conversation.
        super().__init__(
            f"This model's maximum context length is {max_tokens} tokens. "
            f"However, your messages resulted in {num_tokens} tokens.{advice}",
            param="messages",
            code="context_length_exceeded",
        )
        self.num_tokens, self.max_tokens, self.advice = num_tokens, max_tokens, advice


def summarize_error(error: BaseException) -> str:
    """Return the first line of the message, without final punctuation."""
    return str(error).strip().partition("\n")[0].rstrip(".:") or type(error).__name__
