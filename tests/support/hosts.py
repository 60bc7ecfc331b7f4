"""Hosts on a private network, each in Linux namespaces of its own. Nothing joins them to this machine's network."""

import subprocess
from contextlib import ExitStack

_HOLD = ["sh", "-c", "echo; exec cat"]  # It keeps the namespaces until its input is closed.
_NEW_USER = ["unshare", "--user", "--map-root-user"]


def refusal():
    """Why this machine allows no such hosts; empty if it does."""
    probe = [*_NEW_USER, "--net", "--mount", "ip", "link", "add", "type", "veth"]
    done = subprocess.run(probe, capture_output=True, text=True)
    return done.stderr if done.returncode else ""


class Host:
    def __init__(self, stack, unshare, address):
        holder = subprocess.Popen([*unshare, "--net", "--mount", *_HOLD], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert stack.enter_context(holder).stdout.readline()
        self.pid, self.address = holder.pid, address
        # The start of a command that runs on this host.
        self.prefix = [
            "nsenter",
            f"--target={self.pid}",
            "--user",
            "--net",
            "--mount",
            "--preserve-credentials",
            "--wd=.",
        ]
        self.run("ip link set lo up")

    def run(self, command, *arguments):
        return subprocess.check_output([*self.prefix, *command.split(), *map(str, arguments)], text=True)


class Network(ExitStack):
    """`hub` has a bridge, into which each other host is plugged."""

    def __enter__(self):
        self.hub, self._count = Host(self, _NEW_USER, "10.0.0.1"), 1
        for command in ("link add name hub type bridge", "address add 10.0.0.1/24 dev hub", "link set dev hub up"):
            self.hub.run(f"ip {command}")
        return self

    def add_host(self, hidden):
        """Add a host on which the `hidden` folders are empty."""
        self._count += 1
        host = Host(self, [*self.hub.prefix, "unshare"], f"10.0.0.{self._count}")
        self.hub.run(f"ip link add to{host.pid} type veth peer name eth0 netns {host.pid}")
        self.hub.run(f"ip link set to{host.pid} master hub up")
        host.run(f"ip address add {host.address}/24 dev eth0")
        host.run("ip link set eth0 up")
        for folder in hidden:
            host.run("mount -t tmpfs empty", folder)
        return host

    def cut_off(self, host):
        """Unplug a host. Its packets vanish, and no connection is closed."""
        self.hub.run(f"ip link set to{host.pid} nomaster")
