"""The commands that move, sign, name and remove releases."""

from collections.abc import Callable, Iterable

import click
import msgspec

from build_farm import api
from build_farm.cli.output import emit, json_option, store_option, trust_option
from build_farm.model.results import DEFAULT_AGE, DEFAULT_KEEP, Transfer
from build_farm.report import transfers
from build_farm.report.progress import Display

_key = click.option("--key", metavar="FILE", help="Sign with this private key. Default: $BUILD_FARM_SIGNING_KEY.")
_targets = click.option(
    "--target", "targets", metavar="TARGET", multiple=True, help="Only this one; `local` is this machine's. Repeatable."
)


def _command(*examples: str, has_store: bool = True) -> Callable[[Callable[..., None]], click.Command]:
    """Declare a command with these examples, `--store` and `--json`."""
    epilog = "\n".join(["\b", "Examples:", *(f"  build-farm {line}" for line in examples)])
    command = click.command(epilog=epilog)
    return lambda run: json_option(store_option(command(run)) if has_store else command(run))


def _emit(as_json: bool, result: object, lines: Iterable[str]) -> None:
    emit(as_json, lambda: msgspec.to_builtins(result), lambda: lines)


def _transfer(as_json: bool, run: Callable[..., Transfer], *arguments: str, **options: object) -> None:
    with Display("copying", in_bytes=True) as progress:
        done = run(*arguments, **options, progress=progress)
    _emit(as_json, done, transfers.transfer_lines(done))


@_command("push serving --to s3://kernels/prod --key ci.key")
@click.argument("ref")
@click.option("--to", required=True, metavar="REMOTE", help="s3://BUCKET/PREFIX, or a folder.")
@_targets
@_key
def push(ref: str, to: str, store: str | None, targets: tuple[str, ...], key: str | None, as_json: bool) -> None:
    """Copy what a remote lacks of a release, and move its ref there."""
    _transfer(as_json, api.push, ref, to, store=store, targets=targets, key=key)


@_command("fetch serving --from s3://kernels/prod --target local --trust ci.pub", "fetch serving --from serving.tar")
@click.argument("ref")
@click.option("--from", "source", required=True, metavar="REMOTE", help="s3://…, an http(s) URL, a folder or a bundle.")
@_targets
@trust_option
def fetch(
    ref: str, source: str, store: str | None, targets: tuple[str, ...], trust: tuple[str, ...], as_json: bool
) -> None:
    """Copy what the store lacks of a release, check it, and move its ref."""
    _transfer(as_json, api.fetch, ref, source, store=store, targets=targets, trust=trust or None)


@_command("bundle serving --target gfx942 --to serving.tar")
@click.argument("ref")
@click.option("--to", required=True, metavar="FILE", help="The file to write.")
@_targets
def bundle(ref: str, to: str, store: str | None, targets: tuple[str, ...], as_json: bool) -> None:
    """Write a release as one file, for a site with no network."""
    _transfer(as_json, api.bundle, ref, to, store=store, targets=targets)


@_command("keygen ci", has_store=False)
@click.argument("name")
def keygen(name: str, as_json: bool) -> None:
    """Write a new Ed25519 key pair: NAME.key signs, and NAME.pub is trusted."""
    key = api.keygen(name)
    _emit(as_json, {"key": key}, [f"Wrote {name}.key, a secret, and {name}.pub: key {key[:16]}"])


@_command("sign serving --key ci.key")
@click.argument("ref")
@_key
def sign(ref: str, store: str | None, key: str | None, as_json: bool) -> None:
    """Add a signature to a release."""
    done = api.sign(ref, key=key, store=store)
    _emit(as_json, done, [f"{done.release} is signed by {done.key[:16]}"])


@_command("tags serving --store s3://kernels/prod")
@click.argument("name", required=False)
def tags(name: str | None, store: str | None, as_json: bool) -> None:
    """List the refs, and the releases that they name."""
    refs = api.tags(name, store=store)
    _emit(as_json, {"tags": refs}, transfers.tag_lines(refs))


@_command("tag serving:candidate serving:prod")
@click.argument("ref")
@click.argument("as_", metavar="NAME[:TAG]")
def tag(ref: str, as_: str, store: str | None, as_json: bool) -> None:
    """Point NAME or NAME:TAG at the release that REF names."""
    moved = api.tag(ref, as_, store=store)
    _emit(as_json, moved, [f"{moved.ref} -> {moved.release}"])


@_command("untag serving:candidate")
@click.argument("ref", metavar="NAME[:TAG]")
def untag(ref: str, store: str | None, as_json: bool) -> None:
    """Remove a ref, so that gc may remove its releases."""
    api.untag(ref, store=store)
    _emit(as_json, {"ref": ref}, [f"Removed {ref}"])


@_command("rollback serving:prod --store s3://kernels/prod")
@click.argument("ref", metavar="NAME[:TAG]")
def rollback(ref: str, store: str | None, as_json: bool) -> None:
    """Point a ref at the release that it named before."""
    moved = api.rollback(ref, store=store)
    _emit(as_json, moved, [f"{moved.ref} -> {moved.release}"])


@_command("gc --dry-run", "gc --keep 10 --older-than 30d --store s3://kernels/prod")
@click.option("--keep", default=DEFAULT_KEEP, show_default=True, help="Earlier releases to keep for each ref.")
@click.option("--older-than", default=DEFAULT_AGE, metavar="AGE", show_default=True, help="Keep everything younger.")
@click.option("--dry-run", is_flag=True, help="List what would be removed, and change nothing.")
def gc(store: str | None, keep: int, older_than: str, dry_run: bool, as_json: bool) -> None:
    """Remove the releases that no ref needs, and all that only they use."""
    done = api.gc(store=store, keep=keep, older_than=older_than, dry_run=dry_run)
    _emit(as_json, done, transfers.collected_lines(done))


COMMANDS = (push, fetch, bundle, keygen, sign, tags, tag, untag, rollback, gc)
