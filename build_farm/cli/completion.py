"""Shell completion of refs, targets and paths. click itself completes commands and flags."""

import os

import click
from click.shell_completion import CompletionItem, get_completion_class

from build_farm import api
from build_farm.model.errors import BuildFarmError
from build_farm.model.targets import TARGETS


class _Completed(click.types.StringParamType):
    def __init__(self, kind: str) -> None:
        self._kind = kind

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        if self._kind in ("file", "dir"):
            return [CompletionItem(incomplete, type=self._kind)]
        words = list(TARGETS) if self._kind == "target" else _refs(ctx.params.get("store"))
        return [CompletionItem(word) for word in words if word.startswith(incomplete)]


# The kind of completion for each metavar.
_KINDS = {"FILE": "file", "MANIFEST": "file", "MODULE": "file", "DIR": "dir", "STORE": "dir", "REMOTE": "dir"}
_KINDS |= {"TARGET": "target", "REF": "ref", "NAME[:TAG]": "ref", "OLD": "ref", "NEW": "ref"}


def _refs(store: str | None) -> list[str]:
    if "://" in (store or os.environ.get("BUILD_FARM_STORE", "")):
        return []  # A key press must not wait for a network.
    try:
        return [str(tag.ref) for tag in api.tags(store=store)]
    except (BuildFarmError, OSError):
        return []


def complete_values(command: click.Command) -> None:
    for parameter in command.params:
        kind = _KINDS.get((parameter.metavar or parameter.name or "").upper().rstrip("."))
        if kind and parameter.type is click.STRING:
            parameter.type = _Completed(kind)


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands, flags, targets and refs in a shell."""
    kind = get_completion_class(shell)
    assert kind is not None
    click.echo(kind(context.find_root().command, {}, "build-farm", "_BUILD_FARM_COMPLETE").source())
