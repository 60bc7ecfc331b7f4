"""The rules for `make` in which a compiler lists the files that it has read."""

import re


def prerequisites(rules: str) -> list[str]:
    """List the files after the colon of each rule."""
    lines = (re.split(r":(?: |$)", line, maxsplit=1)[-1] for line in rules.replace("\\\n", " ").splitlines())
    words = (word for line in lines for word in re.findall(r"(?:\\[ #]|\S)+", line))
    return [re.sub(r"\\([ #])|\$(\$)", r"\1\2", word) for word in words]
