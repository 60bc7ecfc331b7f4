"""Keeping torch.compile's tracer out of our code."""

import sys
from contextlib import suppress
from typing import Any

from build_farm._patch import UnsupportedVersionError, private
from build_farm.toolchains.common.import_hooks import when_imported


def hide_from_dynamo(*functions: Any) -> None:
    """Have Dynamo skip these and all that they call. After a graph break, it would try to compile our launch path."""

    def hide() -> None:
        with suppress(UnsupportedVersionError):  # Launches are served with any torch.
            frames = private(sys.modules["torch"], "_C._dynamo.eval_frame")
            skip = private(frames, "_FrameAction").SKIP
            for function in functions:
                private(frames, "set_code_exec_strategy")(function.__code__, frames._FrameExecStrategy(skip, skip))

    when_imported("torch", hide)
