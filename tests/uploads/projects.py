"""Folders and wheels for the tests to upload."""

import os
import stat
import zipfile

OFFLINE = "--no-index\n"


def write(folder, files):
    """A name that ends in a slash is a folder."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).mkdir(exist_ok=True) if name.endswith("/") else (folder / name).write_text(text)
    return folder


def tree(folder):
    """The mode and the content of all that is below the folder, by path."""
    found = {}
    for path in folder.rglob("*"):
        mode = path.lstat().st_mode
        content = os.readlink(path) if stat.S_ISLNK(mode) else path.read_bytes() if stat.S_ISREG(mode) else None  # noqa: PTH115
        found[str(path.relative_to(folder))] = mode, content
    return found


def wheel(folder, name, code):
    folder.mkdir(parents=True, exist_ok=True)
    files = {
        f"{name}.py": code,
        f"{name}-1.0.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        f"{name}-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{name}-1.0.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(path := folder / f"{name}-1.0-py3-none-any.whl", "w") as archive:
        for member, text in files.items():
            archive.writestr(member, text)
    return path
