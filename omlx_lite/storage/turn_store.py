"""The reasoning store: each finished turn, in a form small enough to outlive its cached state."""

import json
import logging
import secrets
import time
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from omlx_lite.json_codec import format_json
from omlx_lite.storage.database import Database, compute_checksum
from omlx_lite.types import Json, ToolCall

LookupKey = str | bytes  # an id or a hash
_CHECKED_COLUMNS = ("model", "handle", "key", "spelling", "reasoning", "answer", "calls", "tokens")
_TURNS_WITH_KEY = "SELECT turn FROM names WHERE name = ?1"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TurnRecord:
    model: str = ""
    conversation_hash: bytes | None = None  # None: posted through the API, without a turn
    previous_id: int | None = None
    tokenizer_fingerprint: str = ""
    num_reasoning_tokens: int = 0
    reasoning: str | Json = ""
    answer: str = ""
    tool_calls: Sequence[ToolCall] = ()
    token_ids: Sequence[int] = ()
    format_digest: bytes | None = None  # of the response format that its prompt showed
    has_checksum: bool = True  # False: written in schema version 1
    id: int = 0
    public_id: str = ""
    created_at: float = 0
    expires_at: float = 0


class TurnStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add_record(self, record: TurnRecord, lookup_keys: Iterable[LookupKey] = ()) -> None:
        """A record that has a `public_id` replaces the record with that id."""
        public_ids = [call.id for call in record.tool_calls]
        public_ids = public_ids or [record.public_id or f"turn_{secrets.token_hex(12)}"]
        calls = [{"id": c.id, "name": c.name, "arguments": c.arguments} for c in record.tool_calls]
        row: Json = {
            "expires": self._database.compute_expiry(),
            "created": time.time(),
            "model": record.model,
            "handle": public_ids[0],
            "key": record.conversation_hash,
            "previous": record.previous_id,
            "spelling": record.tokenizer_fingerprint,
            "reasoning_tokens": record.num_reasoning_tokens,
            "reasoning": format_json(record.reasoning),
            "answer": record.answer,
            "calls": format_json(calls),
            "tokens": array("I", record.token_ids).tobytes(),
            "format_digest": record.format_digest,
        }
        text = row["reasoning"] + row["answer"] + row["calls"]
        row["size"] = len(text.encode()) + len(row["tokens"])
        row["checksum"] = compute_checksum(*(row[column] for column in _CHECKED_COLUMNS))
        if record.public_id:
            self.delete_record(record.public_id)
        insert = f"INSERT INTO turns ({', '.join(row)}) VALUES (:{', :'.join(row)})"
        with self._database.open_transaction() as connection:
            turn_id = connection.execute(insert, row).lastrowid
            names = [(key, turn_id) for key in {*public_ids, *lookup_keys}]
            connection.executemany("INSERT INTO names VALUES (?, ?)", names)

    def find_record(self, lookup_key: LookupKey, model: str | None = None) -> TurnRecord | None:
        """Return the newest record with this key, and of this model if one is given."""
        source = "names JOIN turns ON turn = id WHERE name = ? AND model = coalesce(?, model)"
        records = self._select_records(source, "ORDER BY turn DESC LIMIT 1", lookup_key, model)
        return records[0] if records else None

    def get_record(self, record_id: int) -> TurnRecord | None:
        records = self._select_records("turns WHERE id = ?", "", record_id)
        return records[0] if records else None

    def list_records(self, model: str | None, limit: int, offset: int) -> list[TurnRecord]:
        source = "turns WHERE ? IS NULL" if model is None else "turns WHERE model = ?"
        return self._select_records(
            source, f"ORDER BY id DESC LIMIT {limit} OFFSET {offset}", model
        )

    def extend_expiry(self, records: Iterable[TurnRecord]) -> None:
        self._database.extend_expiry("turns", ((r.id, r.expires_at) for r in records))

    def delete_record(self, public_id: str) -> bool:
        """Also deletes the stored responses that hold its text. Return whether it existed."""
        responses = f"SELECT response FROM response_turns WHERE turn IN ({_TURNS_WITH_KEY})"
        statements = [
            f"DELETE FROM responses WHERE id IN ({responses})",
            f"DELETE FROM turns WHERE id IN ({_TURNS_WITH_KEY})",
        ]
        return bool(self._database.delete_rows(statements, public_id))

    def get_totals(self) -> dict[str, tuple[int, int]]:
        """Return the record count and bytes of each model."""
        query = (
            "SELECT model, count(*), sum(size) FROM turns INDEXED BY turns_by_model"
            " WHERE expires > ? GROUP BY model"
        )
        with self._database.open_transaction() as connection:
            rows = connection.execute(query, (time.time(),)).fetchall()
        return {str(model).encode(errors="replace").decode(): (n, size) for model, n, size in rows}

    def _select_records(self, source: str, order: str, *parameters: Any) -> list[TurnRecord]:
        query = f"SELECT turns.* FROM {source} AND +expires > ? {order}"
        with self._database.open_transaction() as connection:
            cursor = connection.execute(query, (*parameters, time.time()))
            columns, rows = [column[0] for column in cursor.description], cursor.fetchall()
        records = (_decode_record(dict(zip(columns, row, strict=True))) for row in rows)
        return [record for record in records if record]


def _decode_record(row: Json) -> TurnRecord | None:
    try:
        checksum = compute_checksum(*(row[column] for column in _CHECKED_COLUMNS))
        if row["checksum"] not in (None, checksum):
            raise ValueError("checksum mismatch")
        return TurnRecord(
            model=row["model"],
            conversation_hash=row["key"],
            previous_id=row["previous"],
            tokenizer_fingerprint=row["spelling"],
            num_reasoning_tokens=min(max(int(row["reasoning_tokens"]), 0), int(row["size"])),
            reasoning=json.loads(row["reasoning"]),
            answer=row["answer"],
            tool_calls=[
                ToolCall(c["id"], c["name"], c["arguments"]) for c in json.loads(row["calls"])
            ],
            token_ids=array("I", row["tokens"]),
            format_digest=row["format_digest"],
            has_checksum=row["checksum"] is not None,
            id=row["id"],
            public_id=row["handle"],
            created_at=float(row["created"]),
            expires_at=float(row["expires"]),
        )
    except (ValueError, TypeError, LookupError):
        log.warning("Turn %s in the reasoning store is corrupt, and is ignored.", row["id"])
        return None
