"""`dynamic`: compiling an integer constexpr as a run-time argument, for the values at which that changes no result."""

import os
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import triton
import triton.language as tl
from msgspec.structs import replace
from triton.compiler.errors import CompilationError
from triton.language.semantic import TritonSemantic

from build_farm._patch import patch
from build_farm.model.arguments import dynamic_type, may_be_dynamic
from build_farm.model.errors import listing
from build_farm.model.targets import Target
from build_farm.model.variants import Specialization
from build_farm.toolchains.triton import settings
from build_farm.toolchains.triton.dynamic.arithmetic import NotDynamicError, Program, shown_path
from build_farm.toolchains.triton.front_end import Source

_ANY_VALUE = range(2**31)
_TRITON = os.path.dirname(triton.__file__)
_LINE_INFO = "TRITON_DISABLE_LINE_INFO"


class DynamicConstexprs:
    """Turns one kernel's exact variants into dynamic ones. It runs the front end once for each that results."""

    def __init__(self, names: Collection[str], target: Target) -> None:
        self._names = names
        self._target = target
        self._values: dict[tuple[str, str], range] = {}

    def applied_to(self, exact: Source, unset: Collection[str] = ()) -> Specialization:
        """A variant with a value that cannot be passed at run time stays exact. Raises NotDynamicError.

        The constexprs in `unset` have no value yet, and hold a placeholder.
        """
        pairs = enumerate(zip(exact.kernel.parameters, exact.specialization.arguments, strict=True))
        named = {
            at: p.name for at, (p, item) in pairs if p.constexpr and p.name in self._names and may_be_dynamic(item)
        }
        if not named:
            return exact.specialization
        dynamic = exact.serving(_with_values(exact.specialization, named, _ANY_VALUE))
        if (key := (exact.kernel.source, dynamic.specialization.key)) not in self._values:
            try:
                self._values[key] = safe_values(dynamic, self._target)
            except NotDynamicError:
                with settings.applied(exact.specialization.knobs, self._target.backend):
                    if not set(unset).isdisjoint(named.values()) or exact.ir_digest(self._target):
                        raise
                self._values[key] = _ANY_VALUE  # The config fails anyway, which is for the build to report.
        given = (exact.specialization.chosen(exact.kernel)[name] for name in named.values() if name not in unset)
        if all(value in self._values[key] for value in given):
            return _with_values(exact.specialization, named, self._values[key])
        return exact.specialization


def _with_values(specialization: Specialization, positions: Collection[int], values: range) -> Specialization:
    arguments = (dynamic_type(values) if at in positions else item for at, item in enumerate(specialization.arguments))
    return replace(specialization, arguments=tuple(arguments))


def safe_values(source: Source, target: Target) -> range:
    """The values that each dynamic constexpr may take. Raises NotDynamicError, which names a line, if none may."""
    names = list(source.specialization.dynamic(source.kernel))
    try:
        with settings.applied(source.specialization.knobs, target.backend), _for_analysis():
            return Program(source.front_end(target).module.str(), names).safe_values()
    except NotDynamicError as error:
        why = str(error)
    except Exception as error:
        why = _rejection(error)
    raise NotDynamicError(f"{listing(f'`{name}`' for name in names)} of {source.kernel.name} cannot be dynamic: {why}")


def check_values(source: Source, target: Target) -> None:
    """Raise NotDynamicError unless a variant is right for all the values that it claims."""
    if claimed := source.specialization.dynamic(source.kernel):
        safe = safe_values(source, target)
        for name, values in claimed.items():
            if values[0] not in safe or values[-1] not in safe:
                raise NotDynamicError(f"`{name}` can be dynamic only from {safe[0]} to {safe[-1]} in this variant")


@contextmanager
def _for_analysis() -> Iterator[None]:
    """Make the front end write line numbers, and mark where a constant would have had another type."""
    with ExitStack() as stack:
        stack.callback(settings.saved())
        os.environ[_LINE_INFO] = "0"
        names = ["binary_op_type_checking_impl", *vars(TritonSemantic).keys() & {"ternary_op_type_checking_impl"}]
        for name in names:
            original = patch(TritonSemantic, name, None)
            stack.callback(setattr, TritonSemantic, name, original)
            setattr(TritonSemantic, name, _marking(original))
        yield


def _marking(promote: Callable[..., Any]) -> Callable[..., Any]:
    """A constant takes the type of a narrow tensor that it meets, where an i32 widens that tensor."""

    def marking(semantic: Any, *operands: Any, **options: Any) -> Any:
        tensors = [operand for operand in operands if isinstance(operand, tl.tensor)]
        narrow = (item.dtype for item in tensors if not (item.dtype.is_ptr() or item.dtype.is_fp16()))
        if any(1 < dtype.primitive_bitwidth < 32 for dtype in narrow):
            for scalar in (item for item in tensors if item.type == tl.int32):
                semantic.builder.create_iabs(scalar.handle)  # The analysis refuses this of a dynamic value.
        return promote(semantic, *operands, **options)

    return marking


def _rejection(error: BaseException) -> str:
    """The innermost line of the kernel at which the front end failed, and its message."""
    place, message = "the front end", f"{type(error).__name__}: {error}"
    link: BaseException | None = error
    while link:
        generators = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(link.__traceback__)]
        generator = next((item for item in reversed(generators) if hasattr(item, "begin_line")), None)
        if isinstance(link, CompilationError) and generator and not generator.file_name.startswith(_TRITON):
            line = getattr(link.node, "lineno", 1)
            text = (link.src or "").splitlines()[line - 1 : line]
            place = f"{shown_path(generator.file_name)}:{generator.begin_line + line} `{''.join(text).strip()}`"
        message = (link.error_message if isinstance(link, CompilationError) else str(link)) or message
        link = link.__cause__
    return f"{place} needs its value at compile time ({message.strip().splitlines()[0][:200]})"
