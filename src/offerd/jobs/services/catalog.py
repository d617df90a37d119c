"""All services, and the watch on the agents for those whose instances are bound to an agent."""

from offerd.client.jobs.definitions import ServiceDefinition
from offerd.jobs.services.service import Service
from offerd.jobs.state.state import State
from offerd.jobs.state.stored import Home, StoredService, Table
from offerd.jobs.state.world import ListedAgent
from offerd.model.errors import ConflictError
from offerd.model.services import Timer

LIST_SECONDS = 2.0
LIST_TIME_SHARE = 0.02  # In a large cluster the agents are listed less often, so that this takes little of the time.


class Catalog:
    def __init__(self, state: State) -> None:
        self._state = state
        self.by_name: dict[str, Service] = {}
        for name, stored in sorted(Table(state.store, "services", StoredService).load(), key=lambda row: row[0]):
            if all(it.framework in state.frameworks for it in stored.versions.values()):
                self.by_name[name] = Service(state, name, stored, self.by_name.pop)
        for key, home in Table(state.store, "homes", Home).load():
            name, _, index = key.partition("/")
            if service := self.by_name.get(name):
                service.homes.by_index[int(index)] = home
        for attempt in state.live_attempts():
            if attempt.version and (service := self.by_name.get(attempt.work)):
                service.adopt(attempt)
            elif attempt.version:
                attempt.give_up()
        self._is_listing = False
        self._timer: Timer | None = None

    def resume(self) -> None:
        self.converge_all()
        self.watch_agents()

    def get_or_add(self, name: str) -> Service:
        """A new service must be given a version at once."""
        if name not in self.by_name:
            self.by_name[name] = Service(self._state, name, StoredService(0, 0), self.by_name.pop)
        return self.by_name[name]

    def check(self, given: dict[str, ServiceDefinition]) -> None:
        """Raise if a host name would lead to two services, or an update changes what instances are bound to."""
        owners: dict[str, str] = {}
        kept = {name: it.release.settings for name, it in self.by_name.items() if name not in given}
        for name, settings in (kept | given).items():
            for host in (name.lower(), *settings.hosts):
                if owners.setdefault(host, name) != name and name in given:
                    raise ConflictError(
                        f"service.{name}.hosts: The host name {host!r} leads to another service already."
                    )
        for name, settings in given.items():
            old = self.by_name[name].release if name in self.by_name else None
            if old and not old.problem and _binding(old.settings) != _binding(settings):
                raise ConflictError(
                    f"service.{name}: An update cannot change a service's `every_agent`, nor its persistent volume or "
                    "the role that has the volume. Remove the service first, or use another name."
                )

    def converge_all(self) -> None:
        for service in self.by_name.values():
            service.converge_soon()

    def watch_agents(self) -> None:
        """List the agents now and then, for as long as any service needs that."""
        if self._timer:
            self._timer.cancel()
        if not self._is_listing and self._bound():
            self._is_listing, asked_at = True, self._state.clock.monotonic()
            self._state.world.list_agents(lambda agents: self._see_agents(agents, asked_at))

    def _bound(self) -> list[Service]:
        return [it for it in self.by_name.values() if it.release.has_homes and not it.release.problem]

    def _see_agents(self, agents: list[ListedAgent] | None, asked_at: float) -> None:
        clock, by_id = self._state.clock, {it.agent.id: it for it in agents or ()}
        for service in self._bound() if agents is not None else ():
            service.see_agents(by_id, asked_at)
        pause = min((clock.monotonic() - asked_at) / LIST_TIME_SHARE, 30 * LIST_SECONDS) if agents else 0
        self._is_listing, self._timer = False, clock.call_later(max(LIST_SECONDS, pause), self.watch_agents)


def _binding(settings: ServiceDefinition) -> tuple[object, ...]:
    role = settings.role if settings.persistent_volume else None
    return settings.every_agent, settings.persistent_volume, settings.persistent_size, role
