"""The programs and driver libraries through which code asks about the GPU, such as `rocminfo` and libcuda."""

import errno
import os
import re
import shlex
import sys
from pathlib import Path
from typing import Any

from build_farm._patch import is_importing_torch
from build_farm.trace.branches import BRANCHES
from build_farm.trace.gpu.products import Gpu

TOOLS = "rocminfo|rocm_agent_enumerator|amdgpu-arch|offload-arch|hipconfig|rocm-smi|amd-smi|nvidia-smi"
_DRIVERS = r"lib(cuda|nvidia-ml|amdhip64|hsa-runtime64|amd_smi|rocm_smi64)\.so"
_PYTHON = r"(?:\S*sh -c )?(\S*/)?python[\d.]*\s"
_NVIDIA_SMI = """
for word; do case $word in
  -L | --list-gpus) printf %s {listing}; exit ;;
  --query-gpu=*) fields=${{word#*=}} ;;
  --format=*) format=$word ;;
esac; done
unit=' MiB'; case $format in *nounits*) unit= ;; esac
case $format in *noheader*) ;; *) echo "$fields" | sed 's/,/, /g' ;; esac
for index in {indexes}; do
  row=
  for field in $(echo "${{fields:-summary}}" | tr , ' '); do case $field in
    index) row="$row, $index" ;;
    name | gpu_name) row="$row, "{name} ;;
    count) row="$row, {count}" ;;
    compute_cap) row="$row, {capability}" ;;
    memory.total) row="$row, {mib}$unit" ;;
    *) echo "nvidia-smi: the virtual GPU does not know its $field" >&2; exit 2 ;;
  esac; done
  printf '%s\\n' "${{row#, }}"
done
"""
# The questions that our nvidia-smi and hipconfig answer. The other tools take none.
_FIELDS = r"index|(gpu_)?name|count|compute_cap|memory\.total"
_ANSWERED = re.compile(rf"^hipconfig --version|\s(-L|--list-gpus|--query-gpu=(({_FIELDS}),?)+)(\s|$)")


def write_tools(gpu: Gpu, folder: Path) -> None:
    """Write the tools into a folder that will come first on PATH. Those that we cannot answer fail."""
    scripts = {name: f"echo '{name}: not found on the virtual GPU' >&2; exit 127" for name in TOOLS.split("|")}
    for name, script in (scripts | _scripts(gpu)).items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)


def _scripts(gpu: Gpu) -> dict[str, str]:
    indexes = range(gpu.count)
    if gpu.is_amd:
        names = f"printf %s {shlex.quote(f'{gpu.target.name}{os.linesep}' * gpu.count)}"
        agents = f"printf %s {shlex.quote(''.join(_agent(gpu, index) for index in indexes))}"
        version = f'[ "$*" = --version ] && printf %s {shlex.quote(gpu.runtime_version)}'
        return {"rocminfo": agents, "hipconfig": version} | dict.fromkeys(
            ("rocm_agent_enumerator", "amdgpu-arch", "offload-arch"), names
        )
    script = _NVIDIA_SMI.format(
        listing=shlex.quote("".join(f"GPU {index}: {gpu.name} (UUID: GPU-{gpu.uuid(index)})\n" for index in indexes)),
        indexes=" ".join(map(str, indexes)),
        name=shlex.quote(gpu.name),
        count=gpu.count,
        capability="{}.{}".format(*gpu.capability),
        mib=gpu.memory_bytes >> 20,
    )
    return {"nvidia-smi": script}


def _agent(gpu: Gpu, index: int) -> str:
    target, kib = gpu.target, gpu.memory_bytes >> 10
    # On Radeon GPUs, HIP counts work-group processors, which have two compute units each.
    units = target.compute_units * (2 if target.name.startswith(("gfx10", "gfx11", "gfx120")) else 1)
    fields = {
        "Name": target.name,
        "Marketing Name": gpu.name,
        "Vendor Name": "AMD",
        "Device Type": "GPU",
        "Chip ID": f"{gpu.pci_id}({gpu.pci_id:#x})",
        **({"Compute Unit": units} if units else {}),
        "Wavefront Size": f"{target.wave_size}({target.wave_size:#x})",
        "Workgroup Max Size": f"{target.max_threads}({target.max_threads:#x})",
    }
    lines = [
        "*******",
        f"Agent {index + 1}",
        "*******",
        *(f"  {name + ':':25}{value}" for name, value in fields.items()),
    ]
    lines += ["  Pool Info:", "    Pool 1", f"      {'Segment:':25}GLOBAL; FLAGS: COARSE GRAINED"]
    lines += [f"      {'Size:':25}{kib}({kib:#x}) KB", "  ISA Info:", "    ISA 1"]
    return "\n".join([*lines, f"      {'Name:':25}amdgcn-amd-amdhsa--{gpu.architecture}", ""])


def watch(gpu: Gpu, folder: Path) -> None:
    """Keep this machine's own tools and drivers out of reach, and warn of each question that goes unanswered."""
    answered = _scripts(gpu)

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        # A GPU build of torch loads its runtime in order to be imported.
        if (
            event == "ctypes.dlopen"
            and (library := re.search(_DRIVERS, str(arguments[0])))
            and not is_importing_torch()
        ):
            if gpu.is_amd != (library[1] in ("cuda", "nvidia-ml")):
                BRANCHES.warn(f"loads {library[0]} itself, and is told that there is none")
            raise OSError(f"{arguments[0]}: cannot open shared object file: the virtual GPU has no driver library")
        if event in ("subprocess.Popen", "os.system"):
            words = arguments[1] if event == "subprocess.Popen" else arguments
            command = " ".join(map(os.fsdecode, words))
            if not BRANCHES.is_program and re.match(_PYTHON, command):
                BRANCHES.warn("starts another Python, which is not on the virtual GPU and is not traced")
            if tool := re.match(rf"(?:\S*sh -c )?(\S*/)?({TOOLS})(\s|$)", command):
                is_ours = not tool[1] or Path(tool[1]) == folder
                is_answered = (
                    is_ours
                    and tool[2] in answered
                    and (tool[2] not in ("nvidia-smi", "hipconfig") or _ANSWERED.search(command[tool.start(2) :]))
                )
                if not is_answered and gpu.is_amd != (tool[2] == "nvidia-smi"):
                    BRANCHES.warn(f"runs `{command[tool.start(2) :]}`, which the virtual GPU cannot answer")
                if not is_ours:
                    raise FileNotFoundError(errno.ENOENT, "not found on the virtual GPU", tool[1] + tool[2])

    sys.addaudithook(audit)
