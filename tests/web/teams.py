"""A cluster with TLS and users, as `offerd init-security` makes it, which the tests may change."""

import json
from urllib.parse import urlencode

from harness.cluster import USER
from tls.site import FIRST, Site


class Teams(Site):
    """`ann` works in `ml/a` and manages `ml`. `vic` sees everything, and may change nothing."""

    def start(self):
        self.start_master()
        self.first = self.agent(FIRST, self.keys / "agents" / FIRST, "--resources=cpus:4;mem:4096")
        config = self.keys / "client" / "config.toml"
        config.write_text(config.read_text().replace(":5050", f":{self.master.address.rpartition(':')[2]}"))
        self.root = tuple(self.admin.split(":"))
        self.ann = self.new_user("ann", roles=["ml/a"], manages=["ml"], run_as=[USER])
        self.vic = self.new_user("vic", kind="viewer")
        self.expect_agents(1)

    def ask(self, path, body=None, user=None, **query):
        body, auth = body and json.dumps(body), ":".join(user or self.root)
        target, kind = f"{path}?{urlencode(query)}", "application/json"
        status, answer = self.master.fetch(target, self.tls, body, auth, Content_Type=kind)
        assert status in (200, 202), answer
        return json.loads(answer or "null")

    def new_user(self, name, **grants):
        return name, self.ask("/offerd/users/add", {"name": name, **grants})["secret"]

    def work(self, verb, **fields):
        """Call the jobs framework as `ann`."""
        return self.ask(f"/offerd/jobs/{verb}", fields, self.ann)

    def url(self, view="", **fields):
        return f"https://{self.master.address}/#/{view}?{urlencode(fields)}"

    def audited(self):
        return [json.loads(line) for line in (self.master.work_dir / "audit.log").read_text().splitlines()]


def script(text, **settings):
    return {"command": ["sh", "-c", text], "cpus": 0.1, "mem": 32, **settings}
