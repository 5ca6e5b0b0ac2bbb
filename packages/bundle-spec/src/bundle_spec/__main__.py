"""The program's entry point."""

from bundle_spec.console.launch import run_program


def main(arguments: list[str] | None = None) -> None:
    run_program("bundle_spec.cli", arguments)


if __name__ == "__main__":
    main()
