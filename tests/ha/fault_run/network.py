"""Hosts on one bridge. The namespaces have no names and no way out, and go when their last process does."""

import os
import subprocess
from pathlib import Path

_RULES = """
table ip faults {
    set unheard { type ipv4_addr; }
    chain input { type filter hook input priority 0; ip saddr @unheard drop; }
}
"""


class Host:
    def __init__(self, ip, enter=()):
        self.ip, self.enter = ip, list(enter)

    def run(self, *command, script=None):
        subprocess.run([*self.enter, *command], input=script, text=True, check=True)

    def stop_hearing(self, others):
        self.run("nft", "add", "element", "ip", "faults", "unheard", "{" + ",".join(it.ip for it in others) + "}")

    def hear_all(self):
        self.run("nft", "flush", "set", "ip", "faults", "unheard")


class Network:
    """This process is the host `here`, and its namespace holds the bridge."""

    def __init__(self):
        if Path("/proc/self/ns/net").readlink() == Path(f"/proc/{os.getppid()}/ns/net").readlink():
            raise SystemExit("This needs a network namespace of its own. Start it with scripts/fault-run.")
        self.hosts, self._holders = [], []
        self.here = Host(self._next_ip())
        self.here.run("ip", "link", "add", "name", "hub", "type", "bridge")
        self._join(self.here, "hub")

    def add_host(self):
        # This child holds the namespace for as long as this process holds the pipe.
        command = ["unshare", "--net", "sh", "-c", "echo; read -r never"]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        holder.stdout.readline()
        self._holders.append(holder)
        host, cable = Host(self._next_ip(), ["nsenter", f"--target={holder.pid}", "--net"]), f"cable{len(self.hosts)}"
        self.here.run("ip", "link", "add", cable, "type", "veth", "peer", "name", "eth0", "netns", str(holder.pid))
        self.here.run("ip", "link", "set", cable, "master", "hub", "up")
        self._join(host, "eth0")
        return host

    def close(self):
        for holder in self._holders:
            holder.communicate()

    def _next_ip(self):
        return f"10.77.0.{len(self.hosts) + 1}"

    def _join(self, host, device):
        setup = f"link set lo up\naddress add {host.ip}/24 dev {device}\nlink set {device} up\n"
        host.run("ip", "-batch", "-", script=setup)
        host.run("nft", "-f", "-", script=_RULES)
        self.hosts.append(host)
