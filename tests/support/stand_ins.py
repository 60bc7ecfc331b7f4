"""Building the stand-in driver libraries, and reading what they recorded."""

import hashlib
import importlib.util
import io
import json
import subprocess
from pathlib import Path

import msgspec
from elftools.elf.elffile import ELFFile


def triton_backend(name):
    """The folder of Triton's `amd` or `nvidia` back end, found without importing Triton."""
    return Path(importlib.util.find_spec("triton").origin).parent / "backends" / name


def compile_stand_in(source, backend, output, *extra):
    """Compile `source` against the vendor's headers, which Triton ships."""
    headers = triton_backend(backend) / "include"
    flags = ["-D_GNU_SOURCE", "-shared", "-fPIC", "-Werror=incompatible-pointer-types", "-Wl,-Bsymbolic", *extra]
    subprocess.run(["cc", *flags, f"-I{headers}", Path(__file__).with_name(source), "-o", output], check=True)
    return output


class Recorder:
    """Reads the calls that a stand-in has logged in `folder`."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def calls(self, kind):
        log = self.folder / "calls"
        calls = map(json.loads, log.read_text().splitlines() if log.exists() else [])
        return [call for call in calls if call["call"] == kind]

    def launches(self):
        """The launches, each with its code object's digest in place of the file name."""
        launches = self.calls("launch")
        for launch in launches:
            launch["digest"] = "sha256:" + hashlib.sha256((self.folder / launch.pop("file")).read_bytes()).hexdigest()
        return launches

    def slots(self, index=-1):
        """One launch's argument bytes, split as the cubin's parameter table or the hsaco's note says."""
        launch = self.calls("launch")[index]
        data = bytes.fromhex(launch["arguments"])
        if launch["file"].endswith(".cubin"):
            return [data[at : at + size] for at, size in zip(launch["offsets"], launch["sizes"], strict=True)]
        elf = ELFFile(io.BytesIO((self.folder / launch["file"]).read_bytes()))
        note = msgspec.msgpack.decode(next(elf.get_section_by_name(".note").iter_notes())["n_descdata"])
        arguments = [a for a in note["amdhsa.kernels"][0][".args"] if not a[".value_kind"].startswith("hidden")]
        return [data[a[".offset"] : a[".offset"] + a[".size"]] for a in arguments]
