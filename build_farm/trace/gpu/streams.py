"""Streams, events and graphs. Nothing runs on the virtual GPU, so nothing has to wait."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch

from build_farm.trace.branches import BRANCHES
from build_farm.trace.gpu.operators.known_values import STATE

# So long that a benchmark repeats nothing.
_ELAPSED_MILLISECONDS = 1000.0
_handles = itertools.count(1)


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


class Event:
    cuda_event = event_id = 0
    __init__ = record = wait = synchronize = _nothing

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "Event") -> float:
        BRANCHES.warn("times the GPU, and gets the same time for everything")
        return _ELAPSED_MILLISECONDS


class Stream:
    synchronize = wait_event = wait_stream = _nothing

    def __init__(self, device: Any = None, priority: int = 0, **kwargs: Any) -> None:
        self.device_index = torch.cuda.device(device).idx if device is not None else torch.cuda.current_device()
        self.device, self.priority = torch.device("cuda", self.device_index), priority
        self.cuda_stream = self.stream_id = self.native_handle = next(_handles)
        self._outer: list[Stream] = []

    def __enter__(self) -> Self:
        self._outer.append(current_stream())
        set_stream(self)
        return self

    def __exit__(self, *error: object) -> None:
        set_stream(self._outer.pop())

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.cuda_stream

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return is_capturing()

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -1


class ExternalStream(Stream):
    def __init__(self, stream_ptr: int, device: Any = None, **kwargs: Any) -> None:
        super().__init__(device)
        self.cuda_stream = stream_ptr


class _Current(threading.local):
    stream: Stream | None = None


_current = _Current()
_defaults: dict[int, Stream] = {}


def default_stream(device: Any = None) -> Stream:
    stream = ExternalStream(0, device)
    return _defaults.setdefault(stream.device_index, stream)


def current_stream(device: Any = None) -> Stream:
    return _current.stream or default_stream(device)


def set_stream(stream: Stream | None) -> None:
    if stream:
        _current.stream = stream if stream.cuda_stream else None


def using(stream: Stream | None) -> Any:
    return stream or contextlib.nullcontext()


def is_capturing() -> bool:
    return STATE.effects is not None


class Graph:
    """The launches of a capture are traced as any are. A replay launches nothing new, but overwrites values."""

    reset = instantiate = enable_debug_mode = register_generator_state = _nothing

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._effects: list[Callable[[], None]] = []

    def capture_begin(self, *args: Any, **kwargs: Any) -> None:
        STATE.effects = self._effects

    def capture_end(self, *error: object) -> None:
        STATE.effects = None

    __enter__, __exit__ = capture_begin, capture_end

    def replay(self) -> None:
        for effect in tuple(self._effects):
            effect()

    def pool(self) -> tuple[int, int]:
        return new_pool()


@contextlib.contextmanager
def capturing(
    cuda_graph: Graph, pool: Any = None, stream: Stream | None = None, *args: Any, **kw: Any
) -> Iterator[None]:
    with stream or Stream(), cuda_graph:
        yield


def new_pool() -> tuple[int, int]:
    return 0, next(_handles)


class MemoryPool:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.id = new_pool()
