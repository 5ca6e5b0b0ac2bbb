"""The program's entry point."""

from bundle_spec.console.launch import launch


def main(arguments: list[str] | None = None) -> None:
    launch("bundle_spec.cli", arguments)


if __name__ == "__main__":
    main()
