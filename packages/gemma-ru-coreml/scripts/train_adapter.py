"""`gemma-ru-coreml train`, as 0.2.0 spelled it: on every pair, and over what is in --out."""

import argparse
import shutil
import tempfile

from gemma_ru_coreml.cli import app


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", required=True)
    options, others = parser.parse_known_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            app(["train", *others, "--out", scratch, "--held-out", "0"])
        except SystemExit as stop:
            if stop.code:
                raise
        shutil.copytree(scratch, options.out, dirs_exist_ok=True)


if __name__ == "__main__":
    main()
