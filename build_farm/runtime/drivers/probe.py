"""Asking a new process about the GPU, where this one must not start the driver, or cannot."""

import os
import subprocess
import sys
from collections.abc import Collection
from typing import cast

from build_farm.model.errors import LaunchError, NoDeviceError
from build_farm.model.targets import Backend
from build_farm.runtime.drivers.libraries import find_driver


def first_architecture(wanted: Collection[Backend]) -> str:
    """The architecture of GPU 0. Raises NoDeviceError."""
    env = dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path), BUILD_FARM_RELEASE="")  # Activating may ask too.
    done = subprocess.run([sys.executable, "-m", __name__, *wanted], env=env, capture_output=True, text=True)
    if done.returncode:
        raise NoDeviceError(done.stderr.strip())
    return done.stdout.split()[-1]


if __name__ == "__main__":
    try:
        print(find_driver(cast(list[Backend], sys.argv[1:])).architecture(0))
    except LaunchError as error:
        sys.exit(str(error))
