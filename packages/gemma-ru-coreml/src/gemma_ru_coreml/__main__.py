"""The program's entry point."""

from bundle_spec.console import launch


def main(arguments: list[str] | None = None) -> None:
    launch("gemma_ru_coreml.cli", arguments)


if __name__ == "__main__":
    main()
