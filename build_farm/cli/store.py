"""The commands that move, sign, name and remove releases."""

from collections.abc import Callable
from typing import Any

import click

from build_farm import api
from build_farm.cli.output import emit, json_option, store_command, trust_option
from build_farm.model.results import DEFAULT_AGE, DEFAULT_KEEP, Transfer
from build_farm.report import text
from build_farm.report.progress import Display

_key = click.option("--key", metavar="FILE", help="Sign with this private key. Default: $BUILD_FARM_SIGNING_KEY.")
_targets = click.option(
    "--target", "targets", metavar="TARGET", multiple=True, help="Only this one; `local` is this machine's. Repeatable."
)


def _transfer(run: Callable[..., Transfer], as_json: bool, **options: object) -> None:
    with Display("copying", in_bytes=True) as progress:
        done = run(**options, progress=progress)
    emit(as_json, lambda: done, lambda: text.transfer_lines(done))


@store_command
@click.argument("ref")
@click.option("--to", required=True, metavar="REMOTE", help="s3://BUCKET/PREFIX, oci://HOST/REPOSITORY, or a folder.")
@_targets
@_key
def push(**options: Any) -> None:
    """Copy what a remote lacks of a release, and move its ref there."""
    _transfer(api.push, **options)


@store_command
@click.argument("ref")
@click.option(
    "--from", "source", required=True, metavar="REMOTE", help="An s3, oci or http(s) URL, a folder or a bundle."
)
@_targets
@trust_option
@click.option("--require-signed-tags", is_flag=True, help="Refuse a ref whose last move no trusted key has signed.")
def fetch(trust: tuple[str, ...], **options: Any) -> None:
    """Copy what the store lacks of a release, check it, and move its ref."""
    _transfer(api.fetch, **options, trust=trust or None)


@store_command
@click.argument("ref")
@click.option("--to", required=True, metavar="FILE", help="The file to write.")
@_targets
def bundle(**options: Any) -> None:
    """Write a release as one file, for a site with no network."""
    _transfer(api.bundle, **options)


@click.command()
@click.argument("name")
@json_option
def keygen(name: str, as_json: bool) -> None:
    """Write a new Ed25519 key pair: NAME.key signs, and NAME.pub is trusted."""
    key = api.keygen(name)
    emit(as_json, lambda: {"key": key}, lambda: [f"Wrote {name}.key, a secret, and {name}.pub: key {key[:16]}"])


@store_command
@click.argument("ref")
@_key
def sign(ref: str, store: str | None, key: str | None, as_json: bool) -> None:
    """Add a signature to a release, and to the ref that names it."""
    done = api.sign(ref, key=key, store=store)
    emit(as_json, lambda: done, lambda: [f"{done.release} is signed by {done.key[:16]}"])


@store_command
@click.argument("name", required=False)
def tags(name: str | None, store: str | None, as_json: bool) -> None:
    """List the refs, and the releases that they name."""
    refs = api.tags(name, store=store)
    emit(as_json, lambda: {"tags": refs}, lambda: text.tag_lines(refs))


@store_command
@click.argument("ref")
@click.argument("as_", metavar="NAME[:TAG]")
@_key
def tag(ref: str, as_: str, store: str | None, key: str | None, as_json: bool) -> None:
    """Point NAME or NAME:TAG at the release that REF names."""
    moved = api.tag(ref, as_, store=store, key=key)
    emit(as_json, lambda: moved, lambda: text.move_lines(moved.ref, moved.release, moved.counter))


@store_command
@click.argument("ref", metavar="NAME[:TAG]")
def untag(ref: str, store: str | None, as_json: bool) -> None:
    """Remove a ref, so that gc may remove its releases."""
    api.untag(ref, store=store)
    emit(as_json, lambda: {"ref": ref}, lambda: [f"Removed {ref}"])


@store_command
@click.argument("ref", metavar="NAME[:TAG]")
@_key
def rollback(ref: str, store: str | None, key: str | None, as_json: bool) -> None:
    """Point a ref at the release that it named before."""
    moved = api.rollback(ref, store=store, key=key)
    emit(as_json, lambda: moved, lambda: text.move_lines(moved.ref, moved.release, moved.counter))


@store_command
@click.option("--keep", default=DEFAULT_KEEP, show_default=True, help="Earlier releases to keep for each ref.")
@click.option("--older-than", default=DEFAULT_AGE, metavar="AGE", show_default=True, help="Keep everything younger.")
@click.option("--dry-run", is_flag=True, help="List what would be removed, and change nothing.")
def gc(store: str | None, keep: int, older_than: str, dry_run: bool, as_json: bool) -> None:
    """Remove the releases that no ref needs, and all that only they use. Repack sparse packs."""
    done = api.gc(store=store, keep=keep, older_than=older_than, dry_run=dry_run)
    emit(as_json, lambda: done, lambda: text.collected_lines(done))


COMMANDS = (push, fetch, bundle, keygen, sign, tags, tag, untag, rollback, gc)
