"""The entry point of the child process in which `preflight` imports compilers and users' modules."""

from build_farm.api.serve import servers
from build_farm.serving.preflight import run_child
from build_farm.toolchains.common.imports import import_object

if __name__ == "__main__":
    run_child(servers(), import_object)
