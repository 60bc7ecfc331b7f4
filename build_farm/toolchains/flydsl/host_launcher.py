"""Splits FlyDSL's artifact, one MLIR module, into its host launcher and its code object, and joins them again."""

from typing import Any

import flydsl

from build_farm._patch import private
from build_farm.model.abi import HostLaunch
from build_farm.toolchains.base import Compiled
from build_farm.toolchains.flydsl.compat import ir

_ObjectAttr = private(flydsl, "_mlir.dialects.gpu.ObjectAttr")
_HOLE = 'bin = ""'


def split(module: Any, target: str, name: str) -> Compiled:
    """Take the code object out of a module, whose context must be current."""
    operations: dict[str, list[Any]] = {"gpu.binary": [], "gpu.launch_func": []}

    def visit(operation: Any) -> Any:
        operations.get(operation.name, []).append(operation.opview)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    if len(operations["gpu.binary"]) != 1:
        raise ValueError(f"the launcher has {len(operations['gpu.binary'])} GPU modules, and a variant holds one")
    binary = operations["gpu.binary"][0].operation
    # FlyDSL loads the first. The attributes around it hold paths and timings.
    code = _ObjectAttr(ir.ArrayAttr(binary.attributes["objects"])[0]).object
    binary.attributes["objects"] = ir.Attribute.parse(f'[#gpu.object<#rocdl.target<chip = "{target}">, {_HOLE}>]')
    launches = tuple(dict.fromkeys(_launch(operation, name) for operation in operations["gpu.launch_func"]))
    first = launches[0] if launches else HostLaunch("", 0, 0, "", name)
    text = module.operation.get_asm(enable_debug_info=False)
    whole = HostLaunch(first.symbol, first.threads, first.dynamic_lds_bytes, text, name)
    return Compiled(code, whole, inner_launches=launches)


def join(launcher: str, code: bytes) -> str:
    return launcher.replace(_HOLE, 'bin = "\\' + code.hex("\\") + '"', 1)


def _launch(operation: Any, entry: str) -> HostLaunch:
    x, y, z = map(_constant, (operation.blockSizeX, operation.blockSizeY, operation.blockSizeZ))
    return HostLaunch(
        ir.SymbolRefAttr(operation.kernel).value[-1], x * y * z, _constant(operation.dynamicSharedMemorySize), "", entry
    )


def _constant(value: Any) -> int:
    """Return a constant operand, or 0 for one that is known only at the launch."""
    owner = getattr(getattr(value, "owner", None), "operation", None)
    if getattr(owner, "name", None) != "llvm.mlir.constant" or owner is None:
        return 0
    return int(ir.IntegerAttr(owner.attributes["value"]).value)
