"""Starts build-farm in a child process, then runs the `sitecustomize` that this one hides."""

import importlib.machinery
import importlib.util
import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _here]

if any(map(os.environ.get, ("BUILD_FARM_RELEASE", "BUILD_FARM_RECORD", "BUILD_FARM_VIRTUAL_GPU"))):
    if importlib.util.find_spec("build_farm") is None:
        sys.path.append(os.path.dirname(os.path.dirname(_here)))
    importlib.import_module("build_farm.startup")

_hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
if _hidden and _hidden.loader:
    sys.modules["sitecustomize"] = importlib.util.module_from_spec(_hidden)
    _hidden.loader.exec_module(sys.modules["sitecustomize"])
