"""Make many seeded edits, and count the results that differ from Triton's JIT. Exits with 1 if there are any."""

import argparse
import math
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.differential.batch import COUNTS, FAULTS, check
from tests.differential.generator import generate
from tests.support.stand_ins import compile_stand_in

_BATCH = 110
# An edited source file may have other entries checked again, which could hide that a change to a data file or a
# variable goes unnoticed. So these batches make only such edits.
_KIND_OF_BATCH = {7: "file", 15: "variable"}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.differential", description=__doc__)
    parser.add_argument("--edits", type=int, default=100)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the sources and the stores")
    options = parser.parse_args()
    batches = min(options.edits, options.jobs * math.ceil(options.edits / options.jobs / _BATCH))

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        library = compile_stand_in("hip_stand_in.c", "amd", Path(scratch, "libamdhip64.so"))

        def run(batch):
            folder = (options.keep or Path(scratch)).absolute() / str(batch)
            folder.mkdir(parents=True)
            numbers = range(batch, options.edits, batches)
            return check([generate(options.seed, n, _KIND_OF_BATCH.get(batch % 24)) for n in numbers], folder, library)

        counts = Counter()
        for tally in pool.map(run, range(batches)):
            counts += tally.counts
            for finding in tally.findings:
                print(finding, flush=True)
    for name in COUNTS:
        print(f"{counts[name]:>7,}  {name}")
    return any(counts[name] for name in FAULTS)


if __name__ == "__main__":
    sys.exit(main())
