"""A task's logs, files and use of resources, in Chromium. The tests write into the sandbox as the task would."""

import contextlib
import os
import random
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from access.people import ADMIN
from harness.cluster import Cluster
from harness.waiting import eventually

from .browsing import PHONE, check, rows, settle
from .site import AGENT_LOGIN, command

NUMBERS = "".join(f"line {number}{'.' * 90}\n" for number in range(3000))


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("logs"))) as cluster:
        agent, framework = cluster.add_agent(), cluster.subscribe()
        framework.launch(agent, command(agent, "t", "t", "echo out; echo err >&2; exec sleep 9999"))
        framework.update("t", state="TASK_RUNNING")
        (sandbox,) = cluster.directory.glob("agent1/**/t/runs/latest")

        def url(**fields):
            return f"http://{cluster.master.address}/#/task?{urlencode({'id': 't', **fields})}"

        yield SimpleNamespace(agent=agent, framework=framework, sandbox=sandbox, url=url)


@pytest.fixture
def view(task, visit, request):
    """Open a file that has this text. The result has the `page`, the `log`, and `add`, which appends to the file."""

    def view(text):
        path = task.sandbox / request.node.originalname

        def add(more):
            with path.open("ab") as file:
                file.write(more.encode())

        add(text)
        page = visit(task.url(file=path.name))
        settle(page)
        log_of(page).scroll_into_view_if_needed()
        return SimpleNamespace(page=page, log=log_of(page), add=add, path=path)

    return view


def log_of(page):
    return page.get_by_role("region", name="The file's text")


def shows(log, text):
    eventually(lambda: log.text_content() == text, explain=lambda: repr(log.text_content()[-500:]))


def test_a_log_reads_as_in_a_terminal(view):
    bar = "".join(f"\r{count:5} █████ of 9999" for count in range(4000, 10_000))
    bars = "".join(f"a {count:5}\nb {count:5}\n\x1b[2A" for count in range(10_000))
    it = view(f"\x1b[31mred\x1b[0m N\0UL <b>\n{bar}\n{bars}\n\n\x1b[33;44mwait\x1b[0m |")
    head = "red NUL <b>\n 9999 █████ of 9999\na  9999\nb  9999\n"
    shows(it.log, f"{head}wait |\n")
    assert it.log.get_by_text("red", exact=True).evaluate(
        "it => getComputedStyle(it).color !== getComputedStyle(it.parentNode).color"
    )
    it.add("\b/\n\x1b[3A\x1b[Ka done\n")
    shows(it.log, head.replace("a  9999", "a done") + "wait /\n")
    check(it.page)


def test_an_error_after_a_very_long_line_is_in_view(view):
    text = f"first\n{'ü' * 65_000}\nValueError: the cause\n"
    it = view(text)
    shows(it.log, text)
    expect(it.log.get_by_text("ValueError")).to_be_in_viewport()


def test_a_log_holds_still_while_it_is_read(view):
    it = view(NUMBERS)
    expect(it.log.get_by_text("line 2999")).to_be_in_viewport()
    it.log.press("Home")
    expect(it.log).to_have_js_property("scrollTop", 0)
    line = it.log.get_by_text(it.log.locator("div").nth(3).text_content().strip(), exact=True)
    line.select_text()
    place = line.bounding_box()
    it.add("a little more\n")
    expect(it.log).to_contain_text("a little more")
    it.add(NUMBERS.replace("line", "flood"))
    expect(it.page.get_by_role("button", name="Show later")).to_be_enabled()
    assert line.bounding_box() == place
    assert it.page.evaluate("getSelection().toString()").strip() == line.text_content().strip()

    it.page.get_by_role("button", name="Show earlier").dispatch_event("click")
    expect(it.log).to_contain_text("line 999.")
    assert line.bounding_box()["y"] == pytest.approx(place["y"], abs=1)
    it.page.get_by_role("button", name="Follow").click()
    expect(it.log.get_by_text("flood 2999")).to_be_in_viewport()
    it.path.write_text("rotated\n")
    shows(it.log, "rotated\n")


def test_a_log_is_searched_and_copied_by_the_keyboard(view):
    text = f"Error (1)\n\n{'x' * 100_000}\n{NUMBERS[:2000]}\nan \x1b[1merr\x1b[0mor (2)\n{NUMBERS[:2000]}\n"
    it = view(text)
    expect(it.log).to_contain_text("error (2)")
    it.page.keyboard.press("/")
    it.page.keyboard.type("error (")
    found = it.page.get_by_role("main").get_by_role("status")
    expect(found).to_contain_text("2 of 2")
    expect(it.log.get_by_text("error (2)")).to_be_in_viewport()
    it.page.keyboard.press("Enter")
    expect(found).to_contain_text("1 of 2Error (1)")
    expect(it.log.get_by_text("Error (1)")).to_be_in_viewport()
    it.log.press("Control+a")
    assert (
        it.page.evaluate("getSelection().toString()").strip()
        == text.replace("\x1b[1m", "").replace("\x1b[0m", "").strip()
    )


def test_stdout_is_never_under_the_stderr_tab(task, visit):
    page = visit(task.url())
    shows(log_of(page), "out\n")
    task.agent.pause()
    try:
        page.get_by_role("navigation", name="Logs").get_by_role("link", name="stderr").click()
        expect(log_of(page)).to_be_hidden()
        expect(page.locator("[data-late]").first).to_be_visible()
    finally:
        task.agent.resume()
    shows(log_of(page), "err\n")


def test_odd_files_work_or_say_why_in_place(task, visit):
    folder, long_name = task.sandbox / "odd", "n" * 255
    (folder / "inner").mkdir(parents=True)
    for name in (b"caf\xe9", b"caf\xe8", b"caf\\xe7", b"inner/deep", b"doomed", long_name.encode()):
        (folder / os.fsdecode(name)).write_text(name.hex())
    (folder / "random").write_bytes(random.Random(1).randbytes(5000))
    for name, target in {"to-folder": "inner", "to-file": "inner/deep", "out": "/etc/passwd", "nowhere": "x"}.items():
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "fifo")
    page = visit(task.url(folder="odd"))
    page.set_viewport_size(PHONE)
    files, main = page.get_by_role("table", name="Files"), page.get_by_role("main")
    expect(files).to_contain_text("fifo (pipe)")
    outcomes = {"caf\\xe9": b"caf\xe9".hex(), "caf\\xe8": b"caf\xe8".hex(), "caf\\xe7": b"caf\\xe7".hex()}
    outcomes |= {"to-file": b"inner/deep".hex(), "random": "This is not text", "out": "outside the sandbox"}
    for name, text in (outcomes | {"nowhere": "no such file"}).items():
        files.get_by_role("link", name=name, exact=True).click()
        expect(main).to_contain_text(text)

    for name, content in ((long_name, long_name.encode()), ("caf\\xe9", b"caf\xe9")):
        button = page.get_by_role("button", name=f"Download {name}")
        assert (box := button.bounding_box())["x"] + box["width"] < PHONE["width"]
        with page.expect_download() as saving:
            button.click()
        assert saving.value.path().read_text() == content.hex()
    page.get_by_role("button", name="Download out").click()
    expect(main).to_contain_text("Cannot download out. This is a link to a place outside the sandbox")

    page.get_by_label("Search this folder").fill("TO-")
    expect(files.get_by_role("link")).to_have_text(["to-file", "to-folder"])
    files.get_by_role("link", name="to-folder").click()
    expect(rows(page, "Files")).to_have_count(1)
    expect(files).to_contain_text("deep")


def test_what_a_task_uses_is_shown_against_what_it_asked_for(task, visit):
    page = visit(task.url())
    expect(page.get_by_role("main")).to_contain_text("of 32 MB asked for")
    expect(page.get_by_role("main")).to_contain_text("of 0.1 asked for")
    task.framework.launch(task.agent, command(task.agent, "short", "short", "true"))
    task.framework.update("short", state="TASK_FINISHED")
    page = visit(task.url(id="short"))
    expect(page.get_by_role("definition").filter(has_text="of 32 MB asked for")).to_be_visible()
    expect(page.get_by_role("main")).to_contain_text("Peak memory")


def test_an_agent_with_credentials_of_its_own_asks_for_them(site, visit):
    page = visit(site.url("task", framework=site.web.id, id="server<b>"), ADMIN)
    page.get_by_label("Principal").fill(AGENT_LOGIN["agent_principal"])
    page.get_by_label("Secret").fill(AGENT_LOGIN["agent_secret"])
    page.keyboard.press("Enter")
    expect(log_of(page)).to_contain_text("first <b>line")
    page.get_by_role("link", name="a <i>/").click()
    page.get_by_role("link", name="ü.html").click()
    shows(log_of(page), "<script>alert(1)</script>\n")
    with page.expect_download() as saving:
        page.get_by_role("button", name="Download ü.html").click()
    assert saving.value.path().read_text() == "<script>alert(1)</script>\n"
    assert AGENT_LOGIN["agent_secret"] not in saving.value.url
