"""The examples at the end of `--help`, for each command that defines no epilog."""

import click

# A line that starts with `#` says what the next one is for.
_EXAMPLES = {
    "build-farm": """
        build-farm init my_ops --to kernels.yaml
        build-farm build kernels.yaml
        build-farm run my_ops -- python serve.py
    """,
    "build": """
        build-farm build serving.yaml
        # One entry on one target, while you edit it
        build-farm build serving.yaml --only gemm --target gfx942
        # In CI
        build-farm build manifests --junit junit.xml --html report.html
    """,
    "plan": """
        build-farm plan serving.yaml --target gfx950
        # What would compile, and which input changed
        build-farm plan serving.yaml --store artifacts --against serving:v1
    """,
    "show": """
        build-farm show serving
        build-farm show serving --html report.html
        # Launch data and assembly
        build-farm show serving rms_norm --target sm_90
    """,
    "diff": """
        build-farm diff serving:v1 serving
        # What a pull request changes, as a comment and as a check
        build-farm diff serving serving --old-store s3://kernels/main --markdown
        build-farm diff serving:v1 serving --fail-on-spills --fail-outside 'gemm*'
    """,
    "init": """
        build-farm init kernels/norm.py
        build-farm init my_ops.attention --target gfx950 --to attention.yaml
    """,
    "schema": "build-farm schema > build-farm.schema.json",
    "completion": """
        # In ~/.bashrc; for zsh, the same in ~/.zshrc
        source <(build-farm completion bash)
        build-farm completion fish > ~/.config/fish/completions/build-farm.fish
    """,
    "verify": """
        build-farm verify
        build-farm verify serving:v1 --store /srv/kernels
    """,
    "export": "build-farm export serving --to objects",
    "run": """
        build-farm run serving -- python serve.py
        # Compile what the release lacks, and record it for the next build
        build-farm run serving --on-miss compile --miss-log misses.jsonl -- python serve.py
    """,
    "record": "build-farm record --to seen.jsonl -- python serve.py",
    "preflight": "build-farm preflight serving --store /srv/kernels --python-path kernels",
}


def add_examples(name: str, command: click.Command) -> None:
    if lines := _EXAMPLES.get(name, "").strip().splitlines():
        # A backspace tells click to leave the paragraph's lines as they are.
        command.epilog = "\b\nExamples:\n" + "\n".join(f"  {line.strip()}" for line in lines)
