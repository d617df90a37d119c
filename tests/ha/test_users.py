"""Users on masters with ZooKeeper."""

from harness import wire
from harness.waiting import becomes

ADMIN = ("admin", "admin-secret")


def test_a_standby_follows_the_users_and_keeps_them_when_it_leads(elected):
    flags = {"credentials": elected.file("credentials", " ".join(ADMIN)), "authenticate_http_readonly": True}
    first, second = elected.add_master(**flags), elected.add_master(**flags)

    def change(verb, **body):
        return wire.request(first.port, "POST", f"/offerd/users/{verb}", body, auth=ADMIN).json()["secret"]

    def status(path, login):
        return wire.request(second.port, "GET", path, auth=login).status

    kept, revoked = ((name, change("add", name=name, kind="viewer")) for name in ("kept", "revoked"))
    becomes(lambda: status("/metrics", revoked), 200)
    change("revoke", name="revoked")
    becomes(lambda: status("/metrics", revoked), 401)
    first.terminate()
    becomes(lambda: status("/offerd/whoami", kept), 200)
    assert status("/offerd/whoami", revoked) == 401
