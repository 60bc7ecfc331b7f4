"""The entry point of the child process in which `preflight` imports compilers and users' modules."""

from build_farm.api.serve import servers
from build_farm.serving.preflight import run_child

if __name__ == "__main__":
    run_child(servers())
