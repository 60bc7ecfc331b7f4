"""The examples at the end of `--help`."""

import re
from textwrap import indent

import click

_OVERVIEW = """
build-farm init my_ops --to kernels.yaml
build-farm build kernels.yaml
build-farm run my_ops -- python serve.py
"""
# A command's help shows the lines that run it, each with the comment above it.
_EXAMPLES = """
build-farm build serving.yaml
# One entry on one target, while you edit it
build-farm build serving.yaml --only gemm --target gfx942
# In CI
build-farm build manifests --junit junit.xml --html report.html
build-farm plan serving.yaml --target gfx950
# What would compile, and which input changed
build-farm plan serving.yaml --store artifacts --against serving:v1
build-farm reproduce serving.yaml
# Each night, a sample of what production runs
build-farm reproduce serving.yaml --store s3://kernels/prod --against serving:prod --sample 200
build-farm show serving
build-farm show serving --html report.html
# Launch data and assembly
build-farm show serving rms_norm --target sm_90
build-farm diff serving:v1 serving
# What a pull request changes, as a comment and as a check
build-farm diff serving serving --old-store s3://kernels/main --markdown
build-farm diff serving:v1 serving --fail-on-spills --fail-outside 'gemm*'
build-farm init kernels/norm.py
build-farm init my_ops.attention --target gfx950 --to attention.yaml
build-farm schema > build-farm.schema.json
# In ~/.bashrc; for zsh, the same in ~/.zshrc
source <(build-farm completion bash)
build-farm completion fish > ~/.config/fish/completions/build-farm.fish
build-farm verify
build-farm verify serving:v1 --store /srv/kernels
build-farm export serving --to objects
build-farm export serving --wheel --to dist --wheel-version 1.4.0
build-farm run serving -- python serve.py
# Compile what the release lacks, and record it for the next build
build-farm run serving --on-miss compile --miss-log misses.jsonl -- python serve.py
build-farm record --to seen.jsonl -- python serve.py
# With no GPU
build-farm record --target gfx950 --to seen.jsonl -- pytest tests/
build-farm check serving --target gfx950 -- python serve.py
build-farm doctor --store /srv/kernels
build-farm preflight serving --store /srv/kernels --python-path kernels
build-farm preflight serving --fail-on-unchecked
build-farm push serving --to s3://kernels/prod --key ci.key
build-farm push serving:prod --to oci://registry.example.com/team/kernels
build-farm fetch serving --from s3://kernels/prod --target local --trust ci.pub
build-farm fetch serving --from serving.tar
build-farm bundle serving --target gfx942 --to serving.tar
build-farm keygen ci
build-farm sign serving --key ci.key
build-farm tags serving --store s3://kernels/prod
build-farm tag serving:candidate serving:prod
build-farm untag serving:candidate
build-farm rollback serving:prod --store s3://kernels/prod --key ci.key
build-farm gc --dry-run
build-farm gc --keep 10 --older-than 30d --store s3://kernels/prod
"""


def add_examples(command: click.Command) -> None:
    examples = re.findall(rf"(?m)^(?:#.*\n)?.*build-farm {command.name}\b.*\n", _EXAMPLES)
    text = _OVERVIEW.lstrip() if isinstance(command, click.Group) else "".join(examples)
    command.epilog = "\b\nExamples:\n" + indent(text, "  ")  # After a backspace, click does not rewrap the lines.
