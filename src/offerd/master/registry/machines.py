"""Machines, as maintenance identifies them: by a hostname, in any letter case, and an IP address."""

from collections.abc import Iterable
from ipaddress import IPv4Address

from offerd.model.errors import InvalidError
from offerd.model.services import host_of
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.steps import Steps


def machine_key(machine: pb.MachineID) -> bytes:
    return _key(machine.hostname, machine.ip)


def machine_of(hostname: str, pid: str) -> bytes:
    return _key(hostname, host_of(pid))


def _key(hostname: str, ip: str) -> bytes:
    return f"{hostname.lower()} {ip}".encode()


def check_machines(machines: Iterable[pb.MachineID]) -> Steps[dict[bytes, pb.MachineID]]:
    """Validate the machines, and return them by `machine_key`."""
    checked = {}
    for machine in machines:
        if not machine.hostname and not machine.ip:
            raise InvalidError("Both 'hostname' and 'ip' for a machine are empty")
        try:
            IPv4Address(machine.ip or 0)
        except ValueError:
            raise InvalidError(f"Machine {describe(machine)} does not have a valid IPv4 address") from None
        if machine_key(machine) in checked:
            raise InvalidError(f"Machine {describe(machine)} appears more than once")
        checked[machine_key(machine)] = machine
        yield None
    return checked


def describe(machine: pb.MachineID) -> str:
    return f"'{machine.hostname}' ({machine.ip})"
