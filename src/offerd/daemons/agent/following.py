"""An agent whose --master is a zk:// URL follows whichever master leads."""

import structlog

from offerd.agent.protocol import registration
from offerd.agent.state.agent import Agent
from offerd.daemons.shell import Shell
from offerd.model.errors import OfferdError
from offerd.net.libprocess.transport import validate_pid
from offerd.store.zookeeper.address import ZkAddress
from offerd.wire.proto.mesos_pb2 import MasterInfo

log = structlog.get_logger()


async def follow_masters(shell: Shell, agent: Agent, address: ZkAddress, timeout: float) -> None:
    from offerd.store.zookeeper.detector import follow_leader

    def on_leader(info: MasterInfo | None) -> None:
        if info:
            log.info("following the leading master", master=info.pid)
            registration.follow(agent, validate_pid(info.pid))
        else:
            log.warning("no master leads", zk=str(address))

    try:
        await follow_leader(address, timeout, on_leader, lambda error: log.warning("still trying", reason=str(error)))
    except OfferdError as error:
        shell.stop(error)
