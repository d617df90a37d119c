"""Runs an MPI program with MPICH, one rank in each task of a gang, with no ssh.

offerd run --gang --count 4 --ports 1 --upload . --requirements requirements.txt -- python3 launch.py python3 pi.py

The first task runs mpiexec with its manual launcher, which prints the command of a proxy for each rank. Every task asks
the first for its command, and runs it.
"""

import os
import socket
import subprocess
import sys
import threading
import time

MARK = b"HYDRA_LAUNCH: "
PATIENCE_SECONDS = 600  # The first task may have to build its environment first.

index, count = int(os.environ["OFFERD_TASK_INDEX"]), int(os.environ["OFFERD_TASK_COUNT"])
host, port, *_ = os.environ["OFFERD_GANG_ADDRESSES"].split(",")[0].split(":")


def lead(server: socket.socket) -> int:
    hosts = ",".join(f"task{it}" for it in range(count))  # Distinct names, so that each task gets a proxy of its own.
    options = ["-launcher", "manual", "-localhost", host, "-hosts", hosts, "-n", str(count), "-genvnone", "-wdir", "."]
    with subprocess.Popen(["mpiexec", *options, *sys.argv[1:]], stdout=subprocess.PIPE) as mpiexec:
        commands = []
        for line in mpiexec.stdout:
            if line == b"HYDRA_LAUNCH_END\n":
                break
            commands += [line.removeprefix(MARK)] * line.startswith(MARK)
        for _ in commands:
            with server.accept()[0] as link:
                link.sendall(commands[int(link.makefile().readline())])
        for line in mpiexec.stdout:
            sys.stdout.buffer.write(line)
            sys.stdout.flush()
    return mpiexec.returncode


def follow() -> int:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while (link := socket.socket()).connect_ex((host, int(port))):
        link.close()
        if time.monotonic() > deadline:
            sys.exit(f"The first task does not answer at {host}:{port}.")
        time.sleep(0.1)
    with link:
        link.sendall(b"%d\n" % index)
        _, *arguments = link.makefile().read().split()
    return subprocess.call(["hydra_pmi_proxy", *arguments])  # By name, since its path differs between agents.


if index == 0:
    threading.Thread(target=follow, daemon=True).start()
    sys.exit(lead(socket.create_server((host, int(port)), backlog=count)))
sys.exit(follow())
