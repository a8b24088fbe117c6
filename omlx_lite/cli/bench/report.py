"""The results as Markdown, and the machine that they come from."""

import os
import platform
from importlib.metadata import version

from omlx_lite.types import Json
from omlx_lite.units import format_size


def describe_machine() -> str:
    from omlx_lite.worker import device  # imports MLX

    memory = format_size(device.get_physical_memory())
    return f"{device.describe_device()}, {os.cpu_count()} cores, {memory}, {platform.platform()}"


def list_versions() -> dict[str, str]:
    versions = {name: version(name) for name in ("omlx-lite", "mlx", "mlx-lm")}
    return versions | {"python": platform.python_version()}


def format_report(results: Json) -> str:
    versions = ", ".join(f"{name} {number}" for name, number in results["versions"].items())
    sections = [f"# omlx-lite bench: {results['model']}", f"{results['machine']}. {versions}."]
    if results["flags"]:
        sections += [
            "## Cache settings",
            "Means of the requests after a conversation's first, with prefill-ahead off.",
            format_flags_table(results["flags"]),
        ]
    if results["speed"]:
        sections += ["## Speed", _format_speed_table(results["speed"])]
    return "\n\n".join([*sections, *results["notes"]])


def format_flags_table(rows: list[Json]) -> str:
    return format_table(
        [
            {
                "Workload": row["workload"],
                "`preserve_thinking`": format_switch(row["preserve_thinking"]),
                "`cache_reasoning_output`": format_switch(row["cache_reasoning_output"]),
                "Prompt": row["prompt_tokens"],
                "Cached": row["cached_tokens"],
                "Prefilled": row["prefilled_tokens"],
                "First token, ms": row["ttft_ms"],
                "Stored, MB": row["stored_bytes"] / 2**20,
                "Runs": row["runs"],
            }
            for row in rows
        ]
    )


def _format_speed_table(rows: list[Json]) -> str:
    return format_table(
        [
            {
                "Workload": row["workload"],
                "Speculation": format_switch(row["speculation"]),
                "Tokens": row["tokens"],
                "Tokens/s": row["tokens_per_second"],
                "Drafts accepted": f"{row['accepted_draft_tokens']} of {row['draft_tokens']}"
                if row["draft_tokens"]
                else None,
                "Runs": row["runs"],
            }
            for row in rows
        ]
    )


def format_switch(is_enabled: bool) -> str:
    return "on" if is_enabled else "off"


def format_table(rows: list[Json]) -> str:
    """Pads the columns, so that the table is also readable in a terminal."""
    columns = []
    for title, first_value in rows[0].items():
        cells = [title, *(_format_cell(row.get(title)) for row in rows)]
        width = max(3, *map(len, cells))
        is_numeric = type(first_value) in (int, float)
        cells = [cell.rjust(width) if is_numeric else cell.ljust(width) for cell in cells]
        cells.insert(1, (":" if is_numeric else "").rjust(width, "-"))
        columns.append(cells)
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
