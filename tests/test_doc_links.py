"""Every relative link, anchor and source file that the manual names exists."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = ("benchmarks", "deploy", "docs", "examples", "scripts", "src", "tests")
FILES = [path for folder in FOLDERS for path in [ROOT / folder, *(ROOT / folder).rglob("*")]]
PATHS = [f"/{path.relative_to(ROOT)}{'/' * path.is_dir()}" for path in FILES]
PAGES = sorted([*ROOT.glob("*.md"), *(path for path in FILES if path.suffix == ".md")])
SOURCE_FILE = r"[\w./-]+\.(?:py|proto)|(?:scripts|tests|benchmarks)/[\w./-]+"
SOURCE_FOLDER = r"[a-z][\w/-]*/"  # On a page for users, such a name may be a folder of a work directory.
WRITTEN_BY_THE_READER = {"hello.py"}

pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links(page):
    """Return the file and the anchor of each relative link."""
    found = re.findall(r"\]\((?![a-z]+:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", prose(page)))
    return [((page.parent / file).resolve() if file else page.resolve(), anchor) for file, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pages
def test_links_lead_to_files_and_headings(page):
    broken = [(file, it) for file, it in links(page) if not file.exists() or (it and it not in anchors(file))]
    assert not broken


@pages
def test_named_source_files_exist(page):
    is_about_code = page.name == "architecture.md" or page.parent.name == "internals"
    pattern = f"{SOURCE_FILE}|{SOURCE_FOLDER}" if is_about_code else SOURCE_FILE
    names = set(re.findall(rf"`({pattern})`", prose(page))) - WRITTEN_BY_THE_READER
    assert not {name for name in names if not any(path.endswith((f"/{name}", f"/{name}/")) for path in PATHS)}


def test_the_contents_link_to_every_page():
    contents = (ROOT / "docs" / "README.md").resolve()
    assert set(contents.parent.rglob("*.md")) <= {contents, *(file for file, _ in links(contents))}
