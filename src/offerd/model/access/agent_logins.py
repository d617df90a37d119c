"""What master and client exchange so that a user can call an agent, and so that a new agent can join."""

from typing import Annotated

import msgspec

TOKEN_SECONDS = 300
MAX_INVITATION_SECONDS = 30 * 86400
HOST_PATTERN = r"\A[a-z0-9][a-z0-9.-]{0,252}\Z"

# A machine's name, and then the other names for its certificate.
Hosts = Annotated[list[Annotated[str, msgspec.Meta(pattern=HOST_PATTERN)]], msgspec.Meta(min_length=1, max_length=100)]


class AgentLogin(msgspec.Struct):
    """The answer of /offerd/token: how the caller is to log in to one agent."""

    token: str | None = None
    may_send_secret: bool = False  # The agent may know the caller's secret, from its own --http_credentials.


class Invitation(msgspec.Struct):
    """The body of /offerd/invite."""

    hosts: Hosts
    seconds: Annotated[float, msgspec.Meta(gt=0, le=MAX_INVITATION_SECONDS)]


class Invited(msgspec.Struct):
    secret: str
    ca: str
    cert: str = ""  # A certificate and its key for the call that joins, if the master asks every caller for one.


class Application(msgspec.Struct):
    """The body of /offerd/join. The machine's private key never leaves it."""

    hosts: Hosts
    secret: str
    public_key: str


class Joined(msgspec.Struct):
    certificate: str
    principal: str
    secret: str
