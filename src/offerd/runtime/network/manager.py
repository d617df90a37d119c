"""The agent's containers that have networks of their own. Plug-ins run in threads, and the event loop goes on."""

import asyncio
import dataclasses
import os
import shlex
import socket
import sys
from collections.abc import Callable, Container, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar
from weakref import WeakValueDictionary

import structlog

from offerd.agent.host import HostError, ProcessSpec, Run
from offerd.model.errors import OfferdError
from offerd.runtime.filesystem.paths import host_errors
from offerd.runtime.network import attachments, cni, configs, namespace, options
from offerd.runtime.network.attachments import Record
from offerd.runtime.network.etc_files import NetworkView
from offerd.runtime.network.settings import NetworkSettings
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.statistics_pb2 import ResourceStatistics

log = structlog.get_logger()
T = TypeVar("T")

MAX_THREADS = 64
RETRY_SECONDS = 60.0  # How often a detachment that has failed is tried again.
# A container joins the built-in bridge while up to so many others are leaving it. Each of those still has an address.
MAX_LEAVING = 64
DOCKER_HOSTNAME_LENGTH = 12
_MACHINE = NetworkView()


@dataclasses.dataclass(eq=False, slots=True)
class ContainerNetwork:
    """The namespace of one container, which the containers nested in it share unless they have their own."""

    directory: Path
    infos: list[pb.NetworkInfo]  # They have no addresses until the container is attached.
    host_ports: set[int]
    record: Record | None = None  # Set once the container is attached.
    error: str = ""
    work: "asyncio.Task[None] | None" = None  # The attachment, and later the detachment.

    @property
    def is_pending(self) -> bool:
        return not (self.record or self.error)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(info.name for info in self.infos)

    def view(self) -> NetworkView:
        """Raises `HostError`."""
        if not self.record:
            raise HostError(self.error or "its network is not ready yet")
        if not (path := self.record.keeper.path):
            raise HostError(f"process {self.record.keeper.pid}, which kept its network namespace, has been killed")
        return NetworkView(path, str(self.directory), self.record.hostname)


class Networks:
    def __init__(self, work_dir: Path, epilogue: Path, settings: NetworkSettings, on_ready: Callable[[], None]) -> None:
        """The supervisor runs the script `epilogue` when it exits. `on_ready` is called after each attachment."""
        self._root, self._epilogue, self._settings, self._on_ready = work_dir / "networks", epilogue, settings, on_ready
        self._joined: dict[str, ContainerNetwork] = {}  # By the key of the container that asked for it.
        self._leaving: dict[ContainerNetwork, None] = {}  # The oldest first.
        self._has_epilogue = False
        self._threads = ThreadPoolExecutor(MAX_THREADS, "network")
        self._turns: WeakValueDictionary[tuple[str, ...], asyncio.Semaphore] = WeakValueDictionary()

    def recover(self) -> None:
        """Read what an earlier agent has attached."""
        for directory in attachments.directories(self._root):
            network = self._joined[directory.name] = ContainerNetwork(directory, [], set())
            if record := attachments.read(directory):
                network.infos, network.host_ports = _infos_in(record), set(record.host_ports)
            if record and record.is_complete:
                network.record = record
            else:
                network.error = "the agent restarted while it set up the network"

    async def run(self, containers: Container[str]) -> None:
        """Detach what belongs to none of the open containers, and repeat detachments that have failed."""
        for key in [key for key in self._joined if key not in containers]:
            self.leave(key)
        while True:
            await asyncio.sleep(RETRY_SECONDS)
            for network in [it for it in self._leaving if not it.work]:
                network.work = asyncio.create_task(self._detach(network, None))

    def join(self, key: str, container: pb.ContainerInfo, resources: Iterable[pb.Resource]) -> None:
        """Begin to attach a container to the networks that it asks for, if any. Raises `HostError`."""
        if (wanted := options.networks_of(container)) is None:
            return
        options.check_ports(wanted, resources)
        if os.geteuid():
            raise HostError("a network other than the host's needs an agent that runs as root")
        default_name = key.replace("-", "")[:DOCKER_HOSTNAME_LENGTH] if container.type == container.DOCKER else key
        hostname = options.hostname_of(container) or default_name
        infos = [pb.NetworkInfo(name=it.info.name) for it in wanted]
        network = ContainerNetwork(self._root / key, infos, {port.host_port for it in wanted for port in it.ports})
        for other_key, other in self._joined.items() if network.host_ports else ():
            if taken := network.host_ports & other.host_ports:
                raise HostError(f"the host port {min(taken)} is still mapped to the container {other_key}")
        self._prepare_root()
        self._joined[key] = network
        network.work = asyncio.create_task(self._attach(network, wanted, hostname, [*self._leaving]))

    def leave(self, key: str) -> None:
        if network := self._joined.pop(key, None):
            self._leaving[network] = None
            network.work = asyncio.create_task(self._detach(network, network.work))

    def of(self, run: Run) -> ContainerNetwork | None:
        """Returns None for a container on the machine's network."""
        return self._joined.get(run.container_id) or self._joined.get(run.parent)

    def view(self, run: Run) -> NetworkView:
        """Raises `HostError`."""
        return network.view() if (network := self.of(run)) else _MACHINE

    def with_addresses(self, run: Run, spec: ProcessSpec) -> ProcessSpec:
        """Replace the agent's address in a process's variables, since it cannot listen on that in its own network."""
        if not (network := self.of(run)):
            return spec
        variables = {"LIBPROCESS_IP": "0.0.0.0"}
        addresses = (it.ip_address for info in network.infos for it in info.ip_addresses)
        variables["MESOS_CONTAINER_IP"] = next(addresses, "127.0.0.1")
        for variable in spec.info.environment.variables:
            variables.pop(variable.name, None)
        return dataclasses.replace(spec, environment={**spec.environment, **variables})

    def add_traffic(self, statistics: ResourceStatistics, run: Run) -> None:
        if (network := self._joined.get(run.container_id)) and network.record:
            for name, count in network.record.keeper.traffic().items():
                setattr(statistics, f"net_{name}", count)

    def open_socket(self, run: Run, family: int) -> socket.socket:
        """A socket stays in the namespace that it was made in."""
        if not (path := self.view(run).namespace):
            return socket.socket(family)
        with namespace.entered(path):
            return socket.socket(family)

    def _prepare_root(self) -> None:
        """Have the supervisor detach the containers whose tasks end while no agent is there to do it."""
        with host_errors("prepare the network"):
            self._root.mkdir(mode=0o700, exist_ok=True)
            if not (self._has_epilogue and self._epilogue.exists()):
                self._epilogue.write_bytes(os.fsencode(_script_to_empty(self._root)))
                self._has_epilogue = True

    async def _attach(
        self,
        network: ContainerNetwork,
        wanted: Sequence[options.WantedNetwork],
        hostname: str,
        leaving: list[ContainerNetwork],
    ) -> None:
        try:
            await self._wait_for_leaving(network, wanted, leaving)
            async with self._turn_for("attach", network):
                if network in self._leaving:
                    raise HostError("its container has ended")
                network.record = await self._in_thread(
                    attachments.attach, network.directory, wanted, hostname, self._settings
                )
            network.infos = _infos_in(network.record)
        except HostError as error:
            network.error = str(error)
        except Exception as error:  # Whatever a plug-in or its configuration causes fails this container alone.
            network.error = f"cannot set up its network: {error}"
        asyncio.get_running_loop().call_soon(self._on_ready)  # In this task, an exception would go unnoticed.

    async def _wait_for_leaving(
        self, network: ContainerNetwork, wanted: Sequence[options.WantedNetwork], leaving: list[ContainerNetwork]
    ) -> None:
        """Wait for those that may hold a port or an address which the container needs.

        A network of the operator's may have few addresses, or only one, so there all of them may.
        """
        neighbours = [it for it in leaving if set(it.names) & set(network.names)]
        if neighbours:
            has_addresses_to_spare: bool = await self._in_thread(_takes_any_built_in_address, wanted, self._settings)
            neighbours = neighbours[:-MAX_LEAVING] if has_addresses_to_spare else neighbours
        port_holders = [it for it in leaving if it.host_ports & network.host_ports]
        if detachments := {it.work for it in neighbours + port_holders if it.work}:
            await asyncio.wait(detachments)

    async def _detach(self, network: ContainerNetwork, attachment: "asyncio.Task[None] | None") -> None:
        if attachment:
            await attachment
        async with self._turn_for("attach", network):  # Tasks wait for attachments, so those that are queued go first.
            pass
        try:
            async with self._turn_for("detach", network):
                await self._in_thread(attachments.detach, network.directory)
            del self._leaving[network]
        except (OfferdError, OSError) as error:
            log.warning("cannot remove a container's network, and will try again", path=network.directory, error=error)
        network.work = None

    def _turn_for(self, action: str, network: ContainerNetwork) -> asyncio.Semaphore:
        """Each network has its own queues, so a plug-in that hangs holds up only the containers that need it."""
        return self._turns.setdefault((action, *network.names), asyncio.Semaphore(cni.RUNS_AT_ONCE))

    async def _in_thread(self, function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)


def _takes_any_built_in_address(wanted: Sequence[options.WantedNetwork], settings: NetworkSettings) -> bool:
    return all(configs.is_built_in(it.info.name, settings) and not options.addresses_in(it.info) for it in wanted)


def _script_to_empty(root: Path) -> str:
    """The script starts Python only if a container is left, and removes itself once none is."""
    modules = os.pathsep.join(map(os.path.abspath, sys.path))
    detach = shlex.join(["env", f"PYTHONPATH={modules}", sys.executable, "-Pm", "offerd.runtime.network", str(root)])
    return f'{{ rmdir {shlex.quote(str(root))} 2>/dev/null || {detach}; }} && rm -- "$0"\n'


def _infos_in(record: Record) -> list[pb.NetworkInfo]:
    return [pb.NetworkInfo.FromString(attachment.info) for attachment in record.attachments]
