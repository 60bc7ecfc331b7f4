"""Reading the rules for `make` that a real compiler writes."""

import subprocess

from build_farm.toolchains.common.make_rules import prerequisites


def test_every_file_of_every_rule_is_listed_whatever_its_name(tmp_path):
    headers = ["a b.h", "c#d.h", "e$f.h", "long" * 30 + ".h"]
    for name in headers:
        (tmp_path / name).touch()
    (tmp_path / "one source.c").write_text("".join(f'#include "{name}"\n' for name in headers))
    (tmp_path / "two.c").touch()
    rules = subprocess.check_output(["cc", "-MM", "one source.c", "two.c"], cwd=tmp_path, text=True)
    assert prerequisites(rules) == ["one source.c", *headers, "two.c"]
