"""The program's entry point."""

from bundle_spec.console import launch


def main(arguments: list[str] | None = None) -> None:
    launch("zenz_coreml.cli", arguments)


if __name__ == "__main__":
    main()
