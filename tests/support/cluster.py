"""A Dask cluster of separate processes, on loopback or on the hosts of a private network."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.project import wait_for

NO_DASHBOARD = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Daemon:
    def __init__(self, folder, role, *arguments, env=None, host=None):
        self.folder = Path(folder)
        self.folder.mkdir()
        self.log = self.folder.with_suffix(".log")
        prefix, address = (host.prefix, host.address) if host else ([], "127.0.0.1")
        command = [*prefix, sys.executable, "-m", "dask", role, "--host", address, *NO_DASHBOARD, *map(str, arguments)]
        env = os.environ | {"TMPDIR": str(self.folder)} | (env or {})
        with self.log.open("w") as log:
            self.process = psutil.Popen(command, cwd=self.folder, env=env, stdout=log, stderr=subprocess.STDOUT)

    def stop(self):
        if self.process.poll() is None:
            self.process.kill()
        self.process.wait()


class Scheduler(Daemon):
    def __init__(self, folder, *arguments, **options):
        file = Path(folder) / "address.json"
        super().__init__(folder, "scheduler", "--port", 0, "--scheduler-file", file, *arguments, **options)
        wait_for(lambda: file.exists() and file.read_text().endswith("}"))
        self.address = json.loads(file.read_text())["address"]


class Worker(Daemon):
    def __init__(self, folder, scheduler, *arguments, threads=1, **options):
        super().__init__(
            folder, "worker", scheduler.address, "--no-nanny", "--nthreads", threads, *arguments, **options
        )

    def joined(self):
        wait_for(lambda: "Registered to:" in self.log.read_text())
        return self

    @property
    def address(self):
        return self.log.read_text().partition("Start worker at:")[2].split()[0]

    def leftovers(self):
        """Its child processes, and the folders of builds. `os.walk` passes over what is deleted under it."""
        names = (name for _, folders, _ in os.walk(self.folder) for name in folders)
        return self.process.children(recursive=True) + [name for name in names if name.startswith("build-farm-")]
