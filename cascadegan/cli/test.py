"""`cascadegan test`."""

from cascadegan.cli import validate


def main(argv: list[str]) -> None:
    validate.main(argv, "test")
