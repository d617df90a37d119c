"""`offerd user` and `offerd whoami`."""

import argparse
import contextlib
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import tomli_w

from offerd.cli.confirm import confirm
from offerd.cli.operating import operate, operate_as
from offerd.cli.options import Parser
from offerd.cli.terminal import formats
from offerd.cli.terminal.tables import note, print_fields, print_json, print_table, say
from offerd.client.connection.config import VERSION, read_config
from offerd.client.operator.operator import Operator
from offerd.client.workloads.client import JobsClient
from offerd.model.access.users import User, UserKind, UserRecord
from offerd.model.errors import ConflictError, InvalidError, NotFoundError, UnsupportedError
from offerd.model.listings.jobs import JobState
from offerd.model.parsers import names
from offerd.store.zookeeper.address import without_credentials

CONFIG_FILE = "config.toml"

_USAGE = """offerd user add NAME [--admin | --viewer] [GRANT ...] --out DIR
       offerd user set NAME [--admin | --viewer | --ordinary] [GRANT ...] [--new-secret --out DIR]
       offerd user list [--all] [--json]
       offerd user revoke NAME [--teardown] [--yes]"""
_EPILOG = (
    "A user may launch tasks in the given roles, as the given accounts, and see, enter and kill only those tasks. "
    "Lists have commas between their entries. 'set' replaces what it is given, and '' empties a list."
)
# Each field of `User` that is a list, with the word for an entry and the option's help.
_LISTS = {
    "roles": ("ROLE", "the roles to launch in, the default first; ml/%% is every role below ml (default: *)"),
    "run_as": ("ACCOUNT", "the accounts on agents that tasks run as, the default first (default: NAME)"),
    "manages": ("ROLE", "may set the quota and the weights of the roles below these"),
    "host_paths": ("PATH[:ro]", "may mount exactly these paths of agents"),
    "devices": ("PATH", "may use these devices of agents"),
}
_SWITCHES = {
    "privileged": "may run privileged containers, and so become root on any agent",
    "reserve": "may reserve resources for the roles",
    "v0": "may run v0 schedulers, which authenticate by CRAM-MD5",
}
_KINDS = {
    "admin": (UserKind.ADMIN, "may do everything"),
    "viewer": (UserKind.VIEWER, "may read the whole state, but no sandbox"),
    "ordinary": (UserKind.USER, "is neither (the default)"),
}
# The options that each verb takes, besides --master.
_OPTIONS_OF = {
    "add": {"name", "kind", "out", "json", *_LISTS, *_SWITCHES},
    "set": {"name", "kind", "out", "json", "new_secret", *_LISTS, *_SWITCHES},
    "list": {"all", "json"},
    "revoke": {"name", "teardown", "yes"},
}


def main(arguments: Sequence[str]) -> None:
    parser = _parser()
    options = parser.parse_intermixed_args(arguments)
    verb, given = options.verb, {name for name, it in vars(options).items() if it != parser.get_default(name)}
    if stray := given - _OPTIONS_OF[verb] - {"verb", "master"}:
        words = {"name": "a name", "kind": "a kind of user"}.get(min(stray), _option(min(stray)))
        parser.error(f"'{verb}' does not take {words}")
    if verb != "list" and not options.name:
        parser.error(f"name the user, as in: offerd user {verb} alice")
    if verb == "set" and not given - {"verb", "master", "name", "json", "out"}:
        parser.error("say what to change, such as --roles or --new-secret")
    if (verb == "add" or options.new_secret) and not (options.out or options.json):
        parser.error(f"give --out DIR for the user's {CONFIG_FILE}, or --json to print the secret")
    if verb == "set" and options.out and not options.new_secret:
        parser.error("--out needs --new-secret, since the master does not have the present secret")
    operate_as(JobsClient, options, {"add": _add_or_set, "set": _add_or_set, "list": _list, "revoke": _revoke}[verb])


def _parser() -> Parser:
    parser = Parser("user", _USAGE, _EPILOG)
    parser.add_argument("verb", nargs="?", choices=list(_OPTIONS_OF), default="list", help=argparse.SUPPRESS)
    parser.add_argument("name", nargs="?", help=argparse.SUPPRESS)
    parser.add_argument("--out", type=Path, metavar="DIR", help=f"the folder for the user's {CONFIG_FILE}")
    parser.add_argument("--new-secret", action="store_true", help="replace the secret, and end the user's sessions")
    parser.add_argument("--teardown", action="store_true", help="also end the user's tasks, jobs and services")
    parser.add_argument("-a", "--all", action="store_true", help="also list revoked users")
    parser.add_yes()
    parser.add_json()
    parser.add_master()
    kinds = parser.add_argument_group("kinds of user").add_mutually_exclusive_group()
    for word, (kind, meaning) in _KINDS.items():
        kinds.add_argument(f"--{word}", dest="kind", action="store_const", const=kind, help=meaning)
    add = parser.add_argument_group("grants").add_argument
    for name, (entry, meaning) in _LISTS.items():
        add(_option(name), type=names, action="extend", metavar=f"{entry},...", help=meaning)
    for name, meaning in _SWITCHES.items():
        add(_option(name), action=argparse.BooleanOptionalAction, help=meaning)
    return parser


def _option(field: str) -> str:
    return "--" + field.replace("_", "-")


async def _add_or_set(operator: Operator, options: argparse.Namespace) -> None:
    fields = {name: it for name in ("kind", *_LISTS, *_SWITCHES) if (it := getattr(options, name)) is not None}
    is_new = options.verb == "add"
    with _new_config(options.out, options.name) if options.out else contextlib.nullcontext() as file:
        cluster = _cluster_settings(operator, options.master)
        if is_new:
            result = await operator.add_user(User(options.name, **fields))
        else:
            result = await operator.change_user(options.name, new_secret=options.new_secret, **fields)
        if file:
            login = {"version": VERSION, "principal": options.name, "secret": result.secret}
            cluster |= {"cert": result.cert} if result.cert else {}
            file.write(tomli_w.dumps(login | cluster, multiline_strings=True))
    if options.json:
        print_json(result)
        return
    say(f"{'Added' if is_new else 'Changed'} {_summary(result.user)}.")
    if options.out:
        say(f"Wrote {options.out / CONFIG_FILE}. Give it to that user alone, as ~/.config/offerd/{CONFIG_FILE}.")


def _cluster_settings(operator: Operator, master: str) -> dict[str, Any]:
    """How the new user reaches the cluster. Nothing of the caller's own login is among these settings."""
    config = operator.login.config
    masters = config.masters if master in read_config().masters else (master, *config.masters)
    # A zk:// URL may have ZooKeeper's password, with which anyone could rewrite the registry.
    shown = map(without_credentials, masters)
    try:
        ca = Path(config.ca_file).read_text() if config.ca_file else config.ca
    except (OSError, UnicodeError) as error:
        raise InvalidError(f"Cannot read the CA in {config.ca_file}: {error}") from None
    return {"masters": list(dict.fromkeys(shown))} | ({"ca": _certificates(ca)} if ca else {})


def _certificates(pem: str) -> str:
    """Only the certificates of a file, which might hold a key too."""
    return "".join(re.findall(r"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----\n?", pem, re.DOTALL))


@contextlib.contextmanager
def _new_config(folder: Path, name: str) -> Iterator[TextIO]:
    """Open a draft before the master is asked, since it shows a secret only once. Only its owner can read it."""
    target = folder / CONFIG_FILE
    try:
        if target.exists() and tomli_w.dumps({"principal": name}) not in target.read_text(errors="replace"):
            raise ConflictError(f"{target} exists, and is not the file of {name!r}. Choose another --out.")
        folder.mkdir(parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=folder, prefix=".")
    except OSError as error:
        raise InvalidError(f"Cannot write {target}: {error.strerror}. Nothing was changed.") from None
    try:
        with os.fdopen(descriptor, "w") as file:
            yield file
        Path(draft).replace(target)
    except OSError as error:
        remedy = f"The secret is lost; make another with 'offerd user set {name} --new-secret --out DIR'."
        raise InvalidError(f"Cannot write {target}: {error.strerror}. {remedy}") from None
    finally:
        Path(draft).unlink(missing_ok=True)


def _summary(user: UserRecord) -> str:
    if user.kind is not UserKind.USER:
        return f"the {user.kind} {user.name}"
    return f"the user {user.name}, with the roles {','.join(user.roles)}, to run as {','.join(user.run_as)}"


def _grants(user: UserRecord) -> str:
    lists = [name for name in _LISTS if name not in ("roles", "run_as") and getattr(user, name)]
    words = [f"{_option(name)[2:]}={','.join(getattr(user, name))}" for name in lists]
    return " ".join([*words, *(name for name in _SWITCHES if getattr(user, name))])


async def _list(operator: Operator, options: argparse.Namespace) -> None:
    users = await operator.users(revoked=options.all)
    if options.json:
        print_json(users)
        return
    rows = (
        (
            it.name,
            it.kind if it.revoked is None else "revoked",
            ",".join(it.roles),
            ",".join(it.run_as),
            _grants(it),
            formats.age(it.created),
        )
        for it in users
    )
    print_table(("NAME", "KIND", "ROLES", "RUNS AS", "GRANTS", "AGE"), rows)


async def _revoke(operator: JobsClient, options: argparse.Namespace) -> None:
    name = options.name
    frameworks = [it for it in await operator.frameworks(state="live") if it.principal == name]
    tasks = formats.count(sum(it.live_tasks for it in frameworks), "task")
    work = f"{formats.count(len(frameworks), 'framework')} with {tasks}"
    ending = f", and tear down {work}, and every job, service and schedule"
    confirm(options, f"revoke {name!r} and end all open sessions" + ending * options.teardown)
    await operator.revoke_user(name)
    say(f"Revoked {name}.")
    if options.teardown:
        for framework in frameworks:
            with contextlib.suppress(InvalidError, NotFoundError):  # The revocation may have ended it already.
                await operator.teardown(framework.id)
        say(f"Tore down {work}.")
        with contextlib.suppress(UnsupportedError):  # The master has --no-jobs.
            await _remove_work(operator, name)
    elif frameworks:
        note(f"{name} had {work}, which may run on. To end all work of {name}, repeat this with --teardown.")


async def _remove_work(client: JobsClient, user: str) -> None:
    """Schedules go before jobs are listed, since each could start another."""
    defined = [it.name for it in await client.schedules() if it.user == user]
    defined += [it.name for it in await client.services() if it.user == user]
    for name in defined:
        await client.remove(name)
        say(f"Removed {name}.")
    jobs = (await client.jobs(user=user, state=f"{JobState.WAITING},{JobState.RUNNING}")).items
    for job in jobs:
        await client.cancel(job.id)
    if jobs:
        say(f"Cancelled {formats.count(len(jobs), 'job')}.")


def whoami(arguments: Sequence[str]) -> None:
    parser = Parser("whoami")
    parser.add_json()
    parser.add_master()
    operate(parser.parse_args(arguments), _whoami)


async def _whoami(operator: Operator, options: argparse.Namespace) -> None:
    identity = await operator.whoami()
    if options.json:
        print_json(identity)
        return
    if user := identity.user:
        fields = {"Kind": user.kind, "Roles": ", ".join(user.roles), "Runs as": ", ".join(user.run_as)}
        fields["Grants"] = _grants(user)
    else:
        fields = {"Kind": "a principal of the master's --credentials" if identity.principal else "not logged in"}
        if identity.principal:
            fields["Rights"] = "what --acls allows" if identity.restricted else "all, as an admin"
    print_fields({"Name": identity.principal, **fields, "Master": (await operator.leader.url()).authority})
