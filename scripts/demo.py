"""Builds, validates and runs a stand-in of each model, then a trained one, as a user would."""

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
    "gemma-ru": Demo(
        "A toy that knows a few dozen sentences. It also drops the dots of ё, an edit that the "
        "filter refuses, since that word is not flagged.",
        [
            ["proofread", "Заче ты пришёл так рано?"],
            ["proofread", "Заче ты пришёл так рано?", "--json"],
        ],
    ),
    "moss-tts": Demo(
        "Random weights, so the speech is noise.",
        [["speak", "Hello from Core ML.", "-o", "{bundle}.wav"]],
    ),
    "omnivoice": Demo(
        "Random weights, so the speech is noise.",
        [["speak", "Hello from Core ML.", "-o", "{bundle}.wav"]],
    ),
    "llm": Demo(
        "Random weights, so the reply is noise.",
        [["chat", "Hello.", "--max-tokens", "8", "--json"]],
    ),
}
QUESTION = "What is the capital of France?"


def run(*command: str) -> None:
    print(f"$ {shlex.join(command)}", flush=True)
    if status := subprocess.run(command).returncode:
        sys.exit(status)


def run_trained() -> None:
    print("\n# llm: trained SmolLM2-135M-Instruct, a download of 270 MB.")
    from llm_coreml.upstream import CHECKPOINT
    from mlprogram import Error

    try:
        with CHECKPOINT.open(None):
            pass
    except Error as error:
        print(f"Left out, since it needs the network. {error}")
        return
    bundle = f"{OUT}/smollm2"
    run("llm-coreml", "build", "--out", bundle, "--context", "512", "--calibration", "none")
    run("coreml-bundle", "validate", bundle)
    run("llm-coreml", "chat", bundle, QUESTION)


def main() -> None:
    if unknown := set(sys.argv[1:]) - set(DEMOS):
        sys.exit(f"No demo of {min(unknown)}. There is: {', '.join(DEMOS)}.")
    for model in sys.argv[1:] or DEMOS:
        command, bundle = f"{model}-coreml", f"{OUT}/{model}"
        print(f"\n# {model}: {DEMOS[model].caveat}")
        run(command, "build", "--stand-in", "--out", bundle)
        run("coreml-bundle", "validate", bundle)
        for subcommand, *arguments in DEMOS[model].runs:
            run(command, subcommand, bundle, *(each.format(bundle=bundle) for each in arguments))
    if "llm" in (sys.argv[1:] or DEMOS):
        run_trained()


if __name__ == "__main__":
    main()
