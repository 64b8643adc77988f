"""The commands that read runs."""

COMMANDS: dict[str, type] = {}
