"""Every toolchain. docs/internals/adding-a-toolchain.md says how to add one."""

from build_farm.toolchains import clang, flydsl, host, inductor, nvrtc, prebuilt, triton
from build_farm.toolchains.spec import ToolchainSpec

# An entry goes to the first that owns it.
TOOLCHAINS = {
    spec.name: spec
    for spec in (triton.SPEC, flydsl.SPEC, prebuilt.SPEC, clang.SPEC, nvrtc.SPEC, host.SPEC, inductor.SPEC)
}


def toolchain_named(name: str) -> ToolchainSpec:
    if name not in TOOLCHAINS:
        from build_farm.model.errors import UsageError

        raise UsageError(
            f"unknown toolchain `{name}`: this build-farm has {', '.join(TOOLCHAINS)}. Upgrade build-farm."
        )
    return TOOLCHAINS[name]


def toolchains_for(entry_kind: str, backend: str | None = None) -> tuple[str, ...]:
    specs = (spec for spec in TOOLCHAINS.values() if backend in (None, *spec.backends))
    return tuple(spec.name for spec in specs if entry_kind in spec.entry_kinds)


def why_reserved(variable: str, value: str) -> str | None:
    """Why a manifest's `env` may not give this variable this value, if it may not."""
    reasons = (spec.reserved_env.get(variable) for spec in TOOLCHAINS.values() if spec.env.get(variable) != value)
    return "`python_path` says where modules are" if variable == "PYTHONPATH" else next(filter(None, reasons), None)
