"""Hugging Face's cache directory, read without importing the hub's HTTP client."""

import contextlib
import json
import shutil
from pathlib import Path

from huggingface_hub import constants

from omlx_lite.errors import SetupError

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def get_repository_directory(hub_id: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{hub_id.replace('/', '--')}")


def find_snapshot(hub_id: str) -> Path | None:
    """Return the directory of the main branch, which may lack any file but config.json."""
    repository = get_repository_directory(hub_id)
    with contextlib.suppress(OSError, ValueError):
        directory = repository / "snapshots" / (repository / "refs/main").read_text()
        if (directory / "config.json").is_file():
            return directory
    return None


def find_complete_snapshot(hub_id: str, is_head: bool = False) -> Path | None:
    """An interrupted download leaves a snapshot with some of its files."""
    if (directory := find_snapshot(hub_id)) is None:
        return None
    if is_head:
        return directory if any(directory.glob("*.safetensors")) else None
    names, index_path = {"model.safetensors"}, directory / "model.safetensors.index.json"
    if index_path.is_file() and not (directory / "model.safetensors").is_file():
        names = set(json.loads(index_path.read_bytes())["weight_map"].values())
    has_tokenizer = any((directory / name).is_file() for name in _TOKENIZER_FILES)
    has_others = all((directory / name).is_file() for name in {*names, "tokenizer_config.json"})
    return directory if has_tokenizer and has_others else None


def count_repository_bytes(hub_id: str) -> int:
    """Counts every revision, and partial files."""
    paths = {path.resolve() for path in get_repository_directory(hub_id).rglob("*")}
    return sum(path.stat().st_size for path in paths if path.is_file())


def delete_repository(hub_id: str) -> None:
    from huggingface_hub import scan_cache_dir

    directory = get_repository_directory(hub_id)
    try:
        if directory.is_symlink():  # its target is the user's own directory
            return directory.unlink()
        # The library also frees files that it stores outside the repository's directory. It
        # deletes by commit hash, which a duplicated repository shares.
        cache = scan_cache_dir(directory.parent)
        own, others = set[str](), set[str]()
        for repository in cache.repos:
            hashes = own if repository.repo_path.name == directory.name else others
            hashes.update(revision.commit_hash for revision in repository.revisions)
        cache.delete_revisions(*own - others).execute()
        if directory.exists():
            shutil.rmtree(directory)
    except OSError as error:
        raise SetupError(f"{directory} cannot be deleted: {error.strerror}.") from error
