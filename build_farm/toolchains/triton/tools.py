"""Finding the assembler or the libdevice that a recorded program used, which a recording knows by its digest.

torch.compile swaps in torch's own ptxas. NVIDIA's wheels have the same file, so a build needs no torch.
"""

import functools
import os
import sys
from pathlib import Path

from build_farm.toolchains.common.packages import files_digest

_ASSEMBLERS = ("nvidia/*/bin/ptxas", "torch/bin/ptxas")
# For each setting, where packages install its file.
_PATTERNS = {
    "TRITON_PTXAS_PATH": _ASSEMBLERS,
    "TRITON_PTXAS_BLACKWELL_PATH": _ASSEMBLERS,
    "TRITON_LIBDEVICE_PATH": ("nvidia/*/nvvm/libdevice/libdevice.10.bc",),
}


@functools.cache
def file_digest(path: str) -> str:
    return files_digest([Path(path)])


def installed_file(variable: str, digest: str) -> str | None:
    """Return the file of an installed package that has this digest, for a setting that names a file."""
    folders = [Path(folder) for folder in sys.path if os.path.isabs(folder)]
    paths = (path for pattern in _PATTERNS.get(variable, ()) for folder in folders for path in folder.glob(pattern))
    return next((str(path) for path in paths if file_digest(str(path)) == digest), None)


def remedy_for(variable: str) -> str:
    if _PATTERNS.get(variable) is _ASSEMBLERS:
        return "for an exact hit, install the program's torch, or `nvidia-cuda-nvcc` of its ptxas, or set it in `env`"
    return "for an exact hit, set it in `env` or in a `setup` module"
