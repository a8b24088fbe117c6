"""Conversion between messages and tokens. No database, no engine."""
