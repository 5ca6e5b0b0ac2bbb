"""The program's entry point."""

from bundle_spec.console import run_program


def main(arguments: list[str] | None = None) -> None:
    run_program("coreml_serve.cli", arguments)


if __name__ == "__main__":
    main()
