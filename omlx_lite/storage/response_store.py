"""Stored Responses, for `previous_response_id`, `item_reference` and GET."""

import json
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from omlx_lite.json_codec import format_json
from omlx_lite.storage.database import Database, compute_checksum
from omlx_lite.types import Json

MIN_SHARED_STRING_CHARS = 2**14
_REFERENCE_PREFIX = "\ud800"  # of a string's digest. No request can hold a lone surrogate.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredResponse:
    id: str
    previous_id: str | None
    items: list[Json]  # its own input, then its output
    body: Json  # the response object without `output`; empty if written in schema version 1
    expires_at: float = 0


class ResponseStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add_response(self, response: StoredResponse, turn_public_ids: Iterable[str]) -> None:
        """Deleting one of the turns in `turn_public_ids` will delete this response."""
        strings: dict[str, str] = {}

        def replace_long_string(text: str) -> str:
            if len(text) < MIN_SHARED_STRING_CHARS:
                return text
            strings[digest := _compute_digest(text)] = text
            return _REFERENCE_PREFIX + digest

        items = format_json(_map_strings(response.items, replace_long_string))
        items = items.encode(errors="backslashreplace").decode()
        values = (response.previous_id, items, format_json(response.body))
        row = (response.id, self._database.compute_expiry(), *values, compute_checksum(*values))
        link = "INSERT OR IGNORE INTO response_turns SELECT turn, ? FROM names WHERE name = ?"
        with self._database.open_transaction() as connection:
            connection.execute("INSERT INTO responses VALUES (?, ?, ?, ?, ?, ?)", row)
            connection.executemany(link, [(response.id, each) for each in turn_public_ids])
            connection.executemany("INSERT OR IGNORE INTO strings VALUES (?, ?)", strings.items())
            pairs = [(digest, response.id) for digest in strings]
            connection.executemany("INSERT INTO response_strings VALUES (?, ?)", pairs)

    def get_response(self, response_id: str) -> StoredResponse | None:
        query = "SELECT previous, items, body, checksum, expires FROM responses WHERE id = ?"
        with self._database.open_transaction() as connection:
            row = connection.execute(
                f"{query} AND expires > ?", (response_id, time.time())
            ).fetchone()
        if row is None:
            return None
        previous_id, items, body, checksum, expires_at = row
        try:
            computed_checksum = compute_checksum(previous_id, items, body)
            if checksum not in (None, computed_checksum):
                raise ValueError("checksum mismatch")
            values = _map_strings(json.loads(items), self._resolve_string), json.loads(body or "{}")
            return StoredResponse(response_id, previous_id, *values, float(expires_at))
        except (ValueError, TypeError):
            log.warning("A stored response is corrupt, and is ignored.")
            return None

    def get_chain(self, response_id: str | None) -> list[StoredResponse] | None:
        """Return a response's ancestors and itself, oldest first. None if one is missing."""
        chain: dict[str, StoredResponse] = {}
        while response_id:
            if response_id in chain or not (response := self.get_response(response_id)):
                return None
            chain[response_id], response_id = response, response.previous_id
        return list(reversed(chain.values()))

    def extend_expiry(self, responses: Iterable[StoredResponse]) -> None:
        self._database.extend_expiry("responses", ((r.id, r.expires_at) for r in responses))

    def delete_response(self, response_id: str) -> bool:
        """Also deletes the record of its own turn. Return whether it existed."""
        statements = [
            "DELETE FROM turns WHERE id IN (SELECT turn FROM names WHERE name = ?1)"
            " AND EXISTS (SELECT 1 FROM responses WHERE id = ?1)",
            "DELETE FROM responses WHERE id = ?1",
        ]
        return bool(self._database.delete_rows(statements, response_id))

    def _resolve_string(self, text: str) -> str:
        if not text.startswith(_REFERENCE_PREFIX):
            return text
        with self._database.open_transaction() as connection:
            query = "SELECT text FROM strings WHERE digest = ?"
            (stored_text,) = connection.execute(query, (text[1:],)).fetchone()
        if _compute_digest(stored_text) != text[1:]:
            raise ValueError("checksum mismatch")
        return str(stored_text)


def _compute_digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()


def _map_strings(value: Any, function: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _map_strings(item, function) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, function) for item in value]
    return function(value) if isinstance(value, str) else value
