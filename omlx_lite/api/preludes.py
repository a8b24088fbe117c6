"""What each protocol streams while its model downloads or opens, before it has a writer."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

from omlx_lite.api.errors import serialize_anthropic_error, serialize_openai_error
from omlx_lite.api.protocols.responses_writer import EMPTY_RESPONSE
from omlx_lite.api.streaming import KEEP_ALIVE_COMMENT, Frames
from omlx_lite.errors import RequestError
from omlx_lite.types import Json


@dataclass(frozen=True)
class Prelude:
    protocol: str
    write_error: Callable[[RequestError], Frames]
    # OpenAI's events carry the id of a response that does not exist yet.
    heartbeat: Json | str = KEEP_ALIVE_COMMENT


def _write_chunk_error(error: RequestError) -> Frames:
    return [serialize_openai_error(error), "[DONE]"]


def _write_response_error(error: RequestError) -> Frames:
    response = EMPTY_RESPONSE | {
        "id": f"resp_{secrets.token_hex(12)}",
        "created_at": int(time.time()),
    }
    details = {"code": error.code or "server_error", "message": str(error)}
    events: dict[str, Json] = {
        "response.created": {"status": "in_progress"},
        "response.failed": {"status": "failed", "error": details},
    }
    for number, (kind, fields) in enumerate(events.items()):
        yield {"type": kind, "sequence_number": number, "response": response | fields}


CHAT = Prelude("chat", _write_chunk_error)
COMPLETIONS = Prelude("completions", _write_chunk_error)
MESSAGES = Prelude("messages", lambda error: [serialize_anthropic_error(error)], {"type": "ping"})
RESPONSES = Prelude("responses", _write_response_error)
