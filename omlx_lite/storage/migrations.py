"""The reasoning store's schema. MIGRATIONS[n] upgrades a database from version n."""

import contextlib
import json
import sqlite3
from collections import defaultdict
from collections.abc import Callable

from xxhash import xxh3_128_digest

# Small columns come first, so that reading them never touches a long turn's overflow pages.
_VERSION_1 = [
    """CREATE TABLE turns (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        expires REAL NOT NULL,
        created REAL NOT NULL,
        size INTEGER NOT NULL,
        model TEXT NOT NULL,
        handle TEXT NOT NULL,     -- the public id: the first tool-call id, or a generated one
        key BLOB,                 -- hash of the conversation through this turn; NULL if posted
        previous INTEGER,         -- the preceding assistant turn
        spelling TEXT NOT NULL,   -- fingerprint of the model, tokenizer and template of `tokens`
        reasoning_tokens INTEGER NOT NULL,
        reasoning TEXT NOT NULL,  -- JSON: a string, or a posted object
        answer TEXT NOT NULL,
        calls TEXT NOT NULL,      -- JSON
        tokens BLOB NOT NULL      -- 32-bit ids
    )""",
    "CREATE INDEX turns_by_expiry ON turns (expires)",
    "CREATE INDEX turns_by_model ON turns (model, id, expires, size)",
    """CREATE TABLE names (       -- lookup keys: ids as TEXT, hashes as BLOB
        name NOT NULL,
        turn INTEGER NOT NULL REFERENCES turns ON DELETE CASCADE,
        PRIMARY KEY (name, turn)
    ) WITHOUT ROWID""",
    "CREATE INDEX names_by_turn ON names (turn)",
    """CREATE TABLE responses (
        id TEXT PRIMARY KEY,
        expires REAL NOT NULL,
        previous TEXT,
        items TEXT NOT NULL       -- JSON: this response's own input and output
    )""",
    "CREATE INDEX responses_by_expiry ON responses (expires)",
]
# The new columns are NULL in rows from version 1.
_VERSION_2 = [
    "ALTER TABLE turns ADD COLUMN format_digest BLOB",
    "ALTER TABLE turns ADD COLUMN checksum BLOB",
    "ALTER TABLE responses ADD COLUMN body TEXT",  # JSON: the response object without `output`
    "ALTER TABLE responses ADD COLUMN checksum BLOB",
    """CREATE TABLE response_turns (  -- the turns whose text a response holds
        turn INTEGER NOT NULL REFERENCES turns ON DELETE CASCADE,
        response TEXT NOT NULL REFERENCES responses ON DELETE CASCADE,
        PRIMARY KEY (turn, response)
    ) WITHOUT ROWID""",
    "CREATE INDEX response_turns_by_response ON response_turns (response)",
]
_VERSION_3 = [
    # Long strings in responses' items, such as images, which clients resend with every turn.
    "CREATE TABLE strings (digest TEXT PRIMARY KEY, text TEXT NOT NULL)",
    """CREATE TABLE response_strings (
        digest TEXT NOT NULL,
        response TEXT NOT NULL REFERENCES responses ON DELETE CASCADE,
        PRIMARY KEY (digest, response)
    ) WITHOUT ROWID""",
    "CREATE INDEX response_strings_by_response ON response_strings (response)",
    """CREATE TRIGGER delete_unused_string AFTER DELETE ON response_strings
    WHEN NOT EXISTS (SELECT 1 FROM response_strings WHERE digest = old.digest)
    BEGIN DELETE FROM strings WHERE digest = old.digest; END""",
]


def _create_tables(connection: sqlite3.Connection) -> None:
    for statement in _VERSION_1:
        connection.execute(statement)


def _link_responses_to_turns(connection: sqlite3.Connection) -> None:
    """Version 1 has no link, so a turn is recognized by its call id, reasoning or answer."""
    for statement in _VERSION_2:
        connection.execute(statement)
    turn_ids: defaultdict[bytes, list[int]] = defaultdict(list)
    for turn_id, public_id, reasoning, answer in connection.execute(
        "SELECT id, handle, reasoning, answer FROM turns"
    ):
        with contextlib.suppress(ValueError, TypeError):
            for text in (public_id, str(json.loads(reasoning)) or answer):
                turn_ids[xxh3_128_digest(text.encode())].append(turn_id)
    for response_id, items in connection.execute("SELECT id, items FROM responses"):
        with contextlib.suppress(ValueError, TypeError, AttributeError):
            parsed_items = json.loads(items)
            texts = [item.get("call_id") for item in parsed_items]
            texts += [part.get("text") for i in parsed_items for part in i.get("content", ())]
            digests = {xxh3_128_digest(text.encode()) for text in texts if text}
            links = {(turn_id, response_id) for d in digests for turn_id in turn_ids.get(d, ())}
            connection.executemany("INSERT INTO response_turns VALUES (?, ?)", links)


def _create_string_tables(connection: sqlite3.Connection) -> None:
    for statement in _VERSION_3:
        connection.execute(statement)


MIGRATIONS: list[Callable[[sqlite3.Connection], None]] = [
    _create_tables,
    _link_responses_to_turns,
    _create_string_tables,
]
