"""Keeping a store: its tags, and its garbage."""

import re

from build_farm.model.errors import UsageError
from build_farm.model.release import Ref, parse_ref
from build_farm.model.shipping import DEFAULT_AGE, DEFAULT_KEEP, Collected, Tag
from build_farm.store import collecting, tagging
from build_farm.store.locations import Location
from build_farm.store.store import Store, existing_storage, open_store, writable

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def tags(name: str | None = None, *, store: Location = None) -> list[Tag]:
    """Every ref, or those of one NAME."""
    return tagging.tags(Store(existing_storage(store)), name)


def tag(ref: str, as_: str, *, store: Location = None) -> Tag:
    """Point `as_`, which is NAME or NAME:TAG, at the release that `ref` names."""
    return tagging.tag(_for_writing(store), ref, _movable(as_))


def untag(ref: str, *, store: Location = None) -> None:
    """Remove a ref, so that `gc` may take its releases."""
    Store(writable(existing_storage(store))).remove(_movable(ref))


def rollback(ref: str, *, store: Location = None) -> Tag:
    """Point a ref at the release that it named before. Each call goes one step further back."""
    return tagging.roll_back(_for_writing(store), _movable(ref))


def gc(
    *, store: Location = None, keep: int = DEFAULT_KEEP, older_than: str = DEFAULT_AGE, dry_run: bool = False
) -> Collected:
    """Remove all but what the refs name, `keep` earlier releases of each ref, and what is younger than `older_than`."""
    if keep < 0:
        raise UsageError(f"--keep cannot be {keep}: give a number from 0.")
    found = re.fullmatch(r"0|(\d{1,9}(?:\.\d+)?) ?([smhdw])", older_than.strip())
    if not found:
        raise UsageError(f"--older-than cannot be {older_than!r}: write 0, or a number with s, m, h, d or w, as in 7d.")
    age = float(found[1]) * _SECONDS[found[2]] if found[1] else 0
    return collecting.collect(Store(writable(existing_storage(store))), keep=keep, age=age, dry_run=dry_run)


def _for_writing(location: Location) -> Store:
    store = open_store(location)
    writable(store.storage)
    return store


def _movable(text: str) -> Ref:
    ref = parse_ref(text)
    if not isinstance(ref, Ref):
        raise UsageError(f"{text} is a digest, which never moves. Write NAME or NAME:TAG.")
    return ref
