"""`python -m mlprogram SCRIPT ARGS...` is `python SCRIPT ARGS...`, where coremltools predicts."""

import os
import sys
from pathlib import Path
from typing import NoReturn

from mlprogram.coremltools_patch import ENGINE_VARIABLE, ENGINES

_USAGE = f"""\
Usage: python -m mlprogram [--engine NAME] SCRIPT [ARGS...]
       python -m mlprogram [--engine NAME] -m MODULE [ARGS...]

Run Python code in which coremltools predicts on any machine. On a Mac nothing changes.

Options:
  --engine NAME  One of {", ".join(ENGINES)}. Only the first, which is the default,
                 computes in fp16 as a device does."""


def main(arguments: list[str]) -> NoReturn:
    engine: str = ENGINES[0]
    if arguments and arguments[0].startswith("--engine="):
        arguments = [*arguments[0].split("=", 1), *arguments[1:]]
    if arguments[:1] == ["--engine"]:
        engine, arguments = "".join(arguments[1:2]), arguments[2:]
    if arguments[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        sys.exit(0)
    if not arguments or engine not in ENGINES:
        print(_USAGE, file=sys.stderr)
        sys.exit(2)

    # Python itself runs the code, so paths, tracebacks and exit codes are as they always are. And
    # the Python processes that it starts, such as pytest's workers, inherit the patch.
    if sys.platform != "darwin":
        start_up = str(Path(__file__).parent / "coremltools_patch" / "start_up")
        paths = filter(None, (start_up, os.environ.get("PYTHONPATH")))
        os.environ.update({"PYTHONPATH": os.pathsep.join(paths), ENGINE_VARIABLE: engine})
    os.execv(sys.executable, [sys.executable, *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
