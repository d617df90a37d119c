"""Adding, changing and revoking users."""

from collections.abc import Mapping

import msgspec

from offerd.client.connection.http import JSON
from offerd.client.connection.master import MasterConnection, decode_answer
from offerd.model.access.users import Identity, NewSecret, User, UserRecord

_NO_USERS = "has no users. Edit its --credentials and --acls."


class _Listing(msgspec.Struct):
    users: list[UserRecord]


class UserCalls(MasterConnection):
    """The part of `Operator` that deals with users. Each change holds at once, on every master and agent."""

    async def whoami(self) -> Identity:
        await self.require_offerd("cannot say whom it takes you for.")
        return await self.get_as(Identity, "/offerd/whoami", {})

    async def users(self, *, revoked: bool = False) -> list[UserRecord]:
        """The users and the agents' identities, by name. With `revoked`, also those that have been revoked."""
        await self.require_offerd(_NO_USERS)
        listing = await self.get_as(_Listing, "/offerd/users", {})
        return [it for it in listing.users if revoked or it.revoked is None]

    async def add_user(self, user: User) -> NewSecret:
        """Add a user. The result has her secret, which the master cannot show again."""
        return await self._change_user("add", user)

    async def change_user(self, name: str, *, new_secret: bool = False, **fields: object) -> NewSecret:
        """Replace these fields of `User`, and keep the others. A change of `kind` keeps none."""
        return await self._change_user("change", {"name": name, "set": fields, "new_secret": new_secret})

    async def revoke_user(self, name: str) -> None:
        """End the user's streams and sessions, and refuse her from now on. Her tasks run on, as after a disconnect."""
        await self._change_user("revoke", {"name": name})

    async def _change_user(self, verb: str, body: User | Mapping[str, object]) -> NewSecret:
        await self.require_offerd(_NO_USERS)
        url = await self.leader.url() / "offerd/users" / verb
        return decode_answer(url, await self.http.fetch(url, msgspec.json.encode(body), JSON), NewSecret)
