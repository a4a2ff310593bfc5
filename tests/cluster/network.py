"""Machines on one host. Each has its own network, name and processes, and they can reach only each other."""

import subprocess
from pathlib import Path

import psutil
import pytest

from tests.test_example import REPOSITORY

TOOLS = REPOSITORY / ".venv-servers" / "cluster"
IP = TOOLS / "bin" / "ip"


class Machine:
    def __init__(self, name, hosts):
        self.name = name
        start = 'hostname "$0" && mount --bind "$1" /etc/hosts && "$2" link set lo up && echo up && read -r'
        namespaces = ["--net", "--uts", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        self._holder = subprocess.Popen(  # it ends with this process, and takes all that runs inside along
            ["unshare", *namespaces, "bash", "-c", start, name, hosts, IP],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        if not self._holder.stdout.readline():
            pytest.skip("cannot create namespaces")
        self.pid = psutil.Process(self._holder.pid).children()[0].pid
        self.inside = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount", "--pid"]
        self.inside += [f"--wdns={REPOSITORY}"]

    def run(self, *command, **options):
        ended = subprocess.run(
            [*self.inside, *map(str, command)], capture_output=True, text=True, timeout=60, **options
        )
        assert ended.returncode == 0, ended.stderr
        return ended.stdout.strip()

    def power_off(self):
        self._holder.stdin.close()
        self._holder.stdout.close()
        self._holder.wait(60)


class Network:
    def __init__(self, folder, names):
        if not IP.exists():
            pytest.skip("the cluster's tools are not installed; run launch_scripts/install_servers.sh")
        self._addresses = {name: f"192.0.2.{number}" for number, name in enumerate(names, 1)}
        self._hosts = Path(folder, "hosts")
        lines = {"localhost": "127.0.0.1"} | self._addresses
        self._hosts.write_text("".join(f"{address} {name}\n" for name, address in lines.items()))
        self._switch = Machine("switch", self._hosts)
        self._ip("link", "add", "name", "br0", "up", "type", "bridge")
        self._ports = {}

    def boot(self, name):
        machine = Machine(name, self._hosts)
        self._ports[machine] = port = f"port{len(self._ports)}"
        # From outside, where the process ids of both are known.
        cable = f"name {port} netns {self._switch.pid} type veth peer name eth0 netns {machine.pid}"
        switch = ["nsenter", f"--target={self._switch.pid}", "--net"]
        subprocess.run([*switch, IP, "link", "add", *cable.split()], check=True)
        address = self._addresses[name]
        machine.run(IP, "link", "set", "eth0", "address", f"02:00:00:00:00:0{address[-1]}", "up")
        machine.run(IP, "address", "add", f"{address}/24", "dev", "eth0")
        self.connect(machine)
        return machine

    def connect(self, machine):
        self._ip("link", "set", self._ports[machine], "master", "br0", "up")

    def cut_off(self, machine):
        """Its packets vanish, and neither side is told."""
        self._ip("link", "set", self._ports[machine], "nomaster")

    def close(self):
        for machine in [*self._ports, self._switch]:
            machine.power_off()

    def _ip(self, *arguments):
        self._switch.run(IP, *arguments)
