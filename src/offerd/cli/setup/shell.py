"""`offerd completion`: the script that sets up a shell. `offerd.cli.completion` answers what the shell then asks."""

from collections.abc import Sequence

import argcomplete

from offerd.cli.options import Parser

_EPILOG = """For bash or zsh, add to its startup file: eval "$(offerd completion bash)", with zsh in place of bash
and after compinit. For fish, run once: offerd completion fish > ~/.config/fish/completions/offerd.fish"""


def main(arguments: Sequence[str]) -> None:
    parser = Parser("completion", epilog=_EPILOG)
    parser.add_argument("shell", choices=("bash", "zsh", "fish"))
    print(argcomplete.shellcode(["offerd"], shell=parser.parse_args(arguments).shell))
