"""Who is calling the jobs framework, and what the master's evaluator lets her do there."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from offerd.client.jobs.template import Template
from offerd.jobs.state.stored import Owner, Submitter
from offerd.model.access.evaluator import Permits
from offerd.model.access.privileges import require_granted
from offerd.model.errors import InvalidError
from offerd.model.roles import DEFAULT_ROLE, validate_role
from offerd.wire.proto import mesos_pb2 as pb

MAX_SETTINGS_BYTES = 256 << 10

T = TypeVar("T", bound=Template)


@dataclass(frozen=True)
class Caller:
    permits: Permits
    account: str = ""  # The Unix user that she asks to run as.

    @property
    def owner(self) -> Owner:
        """A user runs as her own account, whatever she asks for."""
        user, account = self.permits.user, self.account
        if user and user.run_as and account not in user.run_as:
            account = user.run_as[0]
        return Owner(self.permits.principal, account)

    def may_see(self, owner: Owner) -> bool:
        return all(self.permits.allow(it, owner.account, owner.principal) for it in ("view_frameworks", "view_tasks"))

    def may_see_settings(self, owner: Owner) -> bool:
        """A command and its variables are as private as the sandbox."""
        return self.permits.allow("access_sandboxes", owner.account, owner.principal)

    def may_control(self, owner: Owner) -> bool:
        """Stopping or changing work takes the right to tear down its framework, unless the work is her own."""
        is_own = owner.principal is not None and owner.principal == self.permits.principal
        return is_own or self.permits.allow("teardown_frameworks", owner.principal)

    def require_control(self, owner: Owner) -> None:
        if not self.may_control(owner):
            self.permits.require("teardown_frameworks", [owner.principal])

    def rerunning(self, owner: Owner) -> "Caller":
        """A caller who names no account, such as a browser, asks for the one that `owner`'s work ran as."""
        return Caller(self.permits, self.account or owner.account)

    def admit(self, settings: T) -> tuple[T, Submitter]:
        """Fill in the default role, and refuse now what the master would refuse at each launch."""
        user, owner = self.permits.user, self.owner
        if not owner.account:
            raise InvalidError("The call names no account for its tasks to run as. Give one.")
        if (size := len(msgspec.json.encode(settings))) > MAX_SETTINGS_BYTES:
            raise InvalidError(
                f"The settings have {size:,} bytes, over the limit of {MAX_SETTINGS_BYTES:,}. "
                "Put large data in a file to fetch."
            )
        if settings.role is None:
            settings = msgspec.structs.replace(settings, role=user.roles[0] if user and user.roles else DEFAULT_ROLE)
        role = validate_role(settings.role or "")
        self.permits.require_roles([role])
        self.permits.require_account(owner.account)
        command, task = settings.to_command(), pb.TaskInfo()
        command.fill(task, _sample_ports(settings, [it.on_host for it in command.published if it.on_host]), {})
        require_granted(self.permits, task.container)
        return settings, Submitter(owner, role, tuple(settings.capabilities))


def _sample_ports(settings: Template, listed: Sequence[int]) -> Sequence[int]:
    return listed or range(1, 1 + max(bool(settings.ports), len(settings.publish)))
