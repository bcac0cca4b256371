"""Hosts on one machine, which have only a network in common.

This process must be in namespaces of its own, as `make test-clusters` starts it. Nothing can then
reach the outside, and every process ends with it.
"""

import os
import socket
from contextlib import ExitStack, contextmanager, suppress

import psutil

from tests.deploy.seaweed import seaweed
from tests.deploy.support import call, service, wait_for

HOSTS = ("command", "store", "master", "worker-1", "worker-2")
ADDRESSES = {name: f"10.31.0.{number}" for number, name in enumerate(HOSTS, 1)}
# The host's own folder replaces the one that holds all of them, and the rest is read-only.
_MOUNTS = 'mount --bind "$0" "$1" && mount -o remount,bind,ro / && echo up && exec sleep infinity'


class Host:
    """`folder` is its disk as the tests see it, and `home` is where the host itself sees that."""

    def __init__(self, name, home, stack):
        self.name, self.home, self.folder = name, home, home / name
        self.folder.mkdir()
        command = ["unshare", "--net", "--mount", "--uts", "sh", "-c", _MOUNTS, self.folder, home]
        self.pid = stack.enter_context(service(command, log := self.folder / "host.log")).pid
        wait_for(lambda: log.read_text() == "up\n", 10, 0.02)
        self.call("hostname", name)

    def command(self, *command):
        enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts"]
        return [
            *enter,
            "env",
            "-C",
            self.home,
            f"HOME={self.home}",
            f"TMPDIR={self.home}",
            *command,
        ]

    def call(self, *command, **options):
        return call(*self.command(*command), **options)

    def service(self, name, command, environment=None):
        return service(self.command(*command), self.folder / f"{name}.log", env=environment)

    def processes(self):
        network, found = os.readlink(f"/proc/{self.pid}/ns/net"), []
        for process in psutil.process_iter():
            with suppress(OSError):
                if (
                    process.pid != self.pid
                    and os.readlink(f"/proc/{process.pid}/ns/net") == network
                ):
                    found.append(process)
        return found

    def kill_all(self):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()


class Network:
    """This process is the host `command`, and the others are `hosts`. A switch links them."""

    def __init__(self, folder, stack):
        assert os.getpid() == 1, "Run this through `make test-clusters`."
        names = "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        call("mount", "--bind", folder / "hosts", "/etc/hosts")
        socket.sethostname("command")
        self.hosts = {name: Host(name, folder, stack) for name in HOSTS[1:]}
        self.workers = [host for name, host in self.hosts.items() if name.startswith("worker")]
        self._switch = Host("switch", folder, stack)
        self._link("add", "switch", "up", "type", "bridge")
        for name, address in ADDRESSES.items():
            run = self.hosts[name].call if name in self.hosts else call
            peer = "peer", "name", name, "netns", self._switch.pid
            run("ip", "link", "add", "eth0", "type", "veth", *peer)
            run("ip", "address", "add", f"{address}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                run("ip", "link", "set", device, "up")
            self._link("set", "dev", name, "up", "master", "switch")

    def _link(self, *args):
        self._switch.call("ip", "link", *args)

    @contextmanager
    def cut_off(self, host):
        """Its packets are lost, and neither side is told."""
        self._link("set", "dev", host.name, "nomaster")
        try:
            yield
        finally:
            self._link("set", "dev", host.name, "master", "switch")

    @contextmanager
    def delayed(self, round_trip_ms):
        """Each link goes through VDE's wirefilter, since not every kernel has netem."""
        with ExitStack() as stack:
            for name in HOSTS:
                near, far, bridge = (f"{kind}-{name}" for kind in ("a", "b", "br"))
                for tap in (near, far):
                    self._switch.call("ip", "tuntap", "add", tap, "mode", "tap")
                    stack.callback(self._link, "delete", tap)
                self._link("add", bridge, "up", "type", "bridge")
                stack.callback(self._link, "delete", bridge)
                stack.callback(self._link, "set", "dev", name, "master", "switch")
                for port, master in ((name, bridge), (near, bridge), (far, "switch")):
                    self._link("set", "dev", port, "up", "master", master)
                hub = ["sh", "-c", f"sleep infinity | vde_switch --hub --tap {near} --sock {name}"]
                stack.enter_context(self._switch.service(f"hub-{name}", hub))
                wait_for((self._switch.folder / name / "ctl").exists, 10, 0.02)
                # A round trip crosses two links, each of them twice.
                ends, delay = f"{self._switch.home / name}:tap://{far}", round_trip_ms / 4
                wire = ["sh", "-c", 'sleep infinity | wirefilter -v "$0" -d "$1"', ends, delay]
                stack.enter_context(self._switch.service(f"wire-{name}", wire))
            yield


@contextmanager
def network(folder):
    with ExitStack() as stack:
        yield Network(folder, stack)


def store_on(network):
    """SeaweedFS on its host."""
    host = network.hosts["store"]
    # It stays outside the mounts, where its settings name the same folder as they do here.
    prefix = ["nsenter", f"--target={host.pid}", "--net", "--uts"]
    return seaweed(host.folder, 8333, ADDRESSES["store"], prefix)
