"""The commands that move, sign, name and remove releases."""

from collections.abc import Callable

import click
import msgspec

from build_farm import api
from build_farm.cli.output import emit, json_option, store_option, trust_option
from build_farm.model.results import DEFAULT_AGE, DEFAULT_KEEP, Tag, Transfer, TransferProgress
from build_farm.report import transfers
from build_farm.report.progress import Display

_key = click.option("--key", metavar="FILE", help="Sign with this private key. Default: $BUILD_FARM_SIGNING_KEY.")
_targets = click.option(
    "--target", "targets", metavar="TARGET", multiple=True, help="Only this one; `local` is this machine's. Repeatable."
)


def _example(*lines: str) -> str:
    return "\n".join(["\b", "Examples:", *(f"  build-farm {line}" for line in lines)])


def _transferred(as_json: bool, transfer: Callable[[TransferProgress], Transfer]) -> None:
    with Display("copying", in_bytes=True) as progress:
        done = transfer(progress)
    emit(as_json, lambda: msgspec.to_builtins(done), lambda: transfers.transfer_lines(done))


def _tagged(as_json: bool, moved: Tag) -> None:
    emit(as_json, lambda: msgspec.to_builtins(moved), lambda: [f"{moved.ref} -> {moved.release}"])


@click.command(epilog=_example("push serving --to s3://kernels/prod --key ci.key"))
@click.argument("ref")
@click.option("--to", required=True, metavar="REMOTE", help="s3://BUCKET/PREFIX, or a folder.")
@store_option
@_targets
@_key
@json_option
def push(ref: str, to: str, store: str | None, targets: tuple[str, ...], key: str | None, as_json: bool) -> None:
    """Copy what a remote lacks of a release, and move its ref there."""
    _transferred(as_json, lambda shown: api.push(ref, to, store=store, targets=targets, key=key, progress=shown))


@click.command(
    epilog=_example(
        "fetch serving --from s3://kernels/prod --target local --trust ci.pub", "fetch serving --from serving.tar"
    )
)
@click.argument("ref")
@click.option("--from", "source", required=True, metavar="REMOTE", help="s3://…, an http(s) URL, a folder or a bundle.")
@store_option
@_targets
@trust_option
@json_option
def fetch(
    ref: str, source: str, store: str | None, targets: tuple[str, ...], trust: tuple[str, ...], as_json: bool
) -> None:
    """Copy what the store lacks of a release, check it, and move its ref."""
    _transferred(
        as_json, lambda shown: api.fetch(ref, source, store=store, targets=targets, trust=trust or None, progress=shown)
    )


@click.command(epilog=_example("bundle serving --target gfx942 --to serving.tar"))
@click.argument("ref")
@click.option("--to", required=True, metavar="FILE", help="The file to write.")
@store_option
@_targets
@json_option
def bundle(ref: str, to: str, store: str | None, targets: tuple[str, ...], as_json: bool) -> None:
    """Write a release as one file, for a site with no network."""
    _transferred(as_json, lambda shown: api.bundle(ref, to, store=store, targets=targets, progress=shown))


@click.command(epilog=_example("keygen ci"))
@click.argument("name")
@json_option
def keygen(name: str, as_json: bool) -> None:
    """Write a new Ed25519 key pair: NAME.key signs, and NAME.pub is trusted."""
    key = api.keygen(name)
    emit(as_json, lambda: {"key": key}, lambda: [f"Wrote {name}.key, a secret, and {name}.pub: key {key[:16]}"])


@click.command(epilog=_example("sign serving --key ci.key"))
@click.argument("ref")
@store_option
@_key
@json_option
def sign(ref: str, store: str | None, key: str | None, as_json: bool) -> None:
    """Add a signature to a release."""
    done = api.sign(ref, key=key, store=store)
    emit(as_json, lambda: msgspec.to_builtins(done), lambda: [f"{done.release} is signed by {done.key[:16]}"])


@click.command(epilog=_example("tags serving --store s3://kernels/prod"))
@click.argument("name", required=False)
@store_option
@json_option
def tags(name: str | None, store: str | None, as_json: bool) -> None:
    """List the refs, and the releases that they name."""
    refs = api.tags(name, store=store)
    emit(as_json, lambda: {"tags": msgspec.to_builtins(refs)}, lambda: transfers.tag_lines(refs))


@click.command(epilog=_example("tag serving:candidate serving:prod"))
@click.argument("ref")
@click.argument("as_", metavar="NAME[:TAG]")
@store_option
@json_option
def tag(ref: str, as_: str, store: str | None, as_json: bool) -> None:
    """Point NAME or NAME:TAG at the release that REF names."""
    _tagged(as_json, api.tag(ref, as_, store=store))


@click.command(epilog=_example("untag serving:candidate"))
@click.argument("ref", metavar="NAME[:TAG]")
@store_option
@json_option
def untag(ref: str, store: str | None, as_json: bool) -> None:
    """Remove a ref, so that gc may remove its releases."""
    api.untag(ref, store=store)
    emit(as_json, lambda: {"ref": ref}, lambda: [f"Removed {ref}"])


@click.command(epilog=_example("rollback serving:prod --store s3://kernels/prod"))
@click.argument("ref", metavar="NAME[:TAG]")
@store_option
@json_option
def rollback(ref: str, store: str | None, as_json: bool) -> None:
    """Point a ref at the release that it named before."""
    _tagged(as_json, api.rollback(ref, store=store))


@click.command(epilog=_example("gc --dry-run", "gc --keep 10 --older-than 30d --store s3://kernels/prod"))
@store_option
@click.option("--keep", default=DEFAULT_KEEP, show_default=True, help="Earlier releases to keep for each ref.")
@click.option("--older-than", default=DEFAULT_AGE, metavar="AGE", show_default=True, help="Keep everything younger.")
@click.option("--dry-run", is_flag=True, help="List what would be removed, and change nothing.")
@json_option
def gc(store: str | None, keep: int, older_than: str, dry_run: bool, as_json: bool) -> None:
    """Remove the releases that no ref needs, and all that only they use."""
    done = api.gc(store=store, keep=keep, older_than=older_than, dry_run=dry_run)
    emit(as_json, lambda: msgspec.to_builtins(done), lambda: transfers.collected_lines(done))


COMMANDS = (push, fetch, bundle, keygen, sign, tags, tag, untag, rollback, gc)
