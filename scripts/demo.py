"""Builds, validates and runs a stand-in of each model, with the commands that a user would type."""

import shlex
import subprocess
import sys
from dataclasses import dataclass

OUT = "dist/demo"


@dataclass(frozen=True)
class Demo:
    """Each of `runs` is a subcommand, then the arguments that follow the bundle."""

    caveat: str
    runs: list[list[str]]


DEMOS = {
    "zenz": Demo(
        "A toy that knows a few dozen phrases.",
        [
            ["convert", "にほんご"],
            ["convert", "はし", "--left-context", "川にかかる"],
            ["convert", "はし", "--left-context", "ご飯を食べる"],
        ],
    ),
}


def run(*command: str) -> None:
    print(f"$ {shlex.join(command)}", flush=True)
    if status := subprocess.run(command).returncode:
        sys.exit(status)


def main() -> None:
    if unknown := set(sys.argv[1:]) - set(DEMOS):
        sys.exit(f"No demo of {min(unknown)}. There is: {', '.join(DEMOS)}.")
    for model in sys.argv[1:] or DEMOS:
        command, bundle = f"{model}-coreml", f"{OUT}/{model}"
        print(f"\n# {model}: {DEMOS[model].caveat}")
        run(command, "build", "--stand-in", "--out", bundle)
        run("coreml-bundle", "validate", bundle)
        for subcommand, *arguments in DEMOS[model].runs:
            run(command, subcommand, bundle, *arguments)


if __name__ == "__main__":
    main()
