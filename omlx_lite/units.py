"""Parsing and formatting sizes and durations."""

import re

_SIZES = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_DURATIONS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_NUMBER = r"(\d{1,15}(?:\.\d*)?|\.\d+)\s*"


def parse_size(text: str) -> int:
    if not (match := re.fullmatch(_NUMBER + r"(?:([kmgt])i?)?b?", text.strip().lower())):
        raise ValueError(f"{text!r} is not a size. Write it like 512MB or 20GB.")
    return int(float(match[1]) * _SIZES[match[2] or ""])


def parse_duration(text: str) -> float:
    match = re.fullmatch(_NUMBER + r"([a-z]*)", text.strip().lower())
    if not match or match[2] not in _DURATIONS:
        raise ValueError(f"{text!r} is not a duration. Write it like 2s, 30m or 24h.")
    return float(match[1]) * _DURATIONS[match[2]]


def format_size(size: float) -> str:
    unit = next((unit for unit in "tgmk" if size >= _SIZES[unit]), "")
    return f"{size / _SIZES[unit]:.1f} {unit.upper()}B" if unit else f"{size:.0f} B"
