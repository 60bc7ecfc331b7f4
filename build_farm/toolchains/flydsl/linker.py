"""`ld.lld -shared OBJECT -o OUTPUT`, done by the linker inside Triton. MLIR runs this file as a program."""

import importlib.util
import sys


def main(library: str, *arguments: str) -> None:
    # The library alone loads several times faster than the package around it.
    spec = importlib.util.spec_from_file_location("libtriton", library)
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(native := importlib.util.module_from_spec(spec))
    output = arguments[arguments.index("-o") + 1]
    (source,) = (item for item in arguments if not item.startswith("-") and item != output)
    native.amd.link_hsaco(source, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
