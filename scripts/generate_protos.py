"""Write the classes and type stubs of the .proto files: in place, or below the folder given as the argument."""

import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent / "src"


def generate(target: Path) -> None:
    command = [
        *(sys.executable, "-m", "grpc_tools.protoc"),
        f"--plugin=protoc-gen-mypy={Path(sys.executable).with_name('protoc-gen-mypy')}",
        f"--proto_path={SOURCE}",
        f"--python_out={target}",
        f"--mypy_out=quiet:{target}",
    ]
    subprocess.run([*command, *sorted(SOURCE.rglob("*.proto"))], check=True)


if __name__ == "__main__":
    generate(Path(sys.argv[1]) if len(sys.argv) > 1 else SOURCE)
