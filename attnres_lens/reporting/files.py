"""Writing a result whole, or not at all."""

from collections.abc import Iterable
from pathlib import Path

from attnres_lens.errors import InputError, OccupiedError
from attnres_lens.files import PathLike, atomic_write
from attnres_lens.store import local_path

#: Other endings that do not mislead.
ALSO = {".html": (".htm",), ".csv": (".txt",)}


def write(path: PathLike, suffix: str, pieces: Iterable[str]) -> Path:
    """Write text to a file, and return its path.

    Only a file that ends in `suffix` is replaced, so that a slip of the hand cannot destroy another kind.
    """
    local_path(path)  # refuses a URL
    path = Path(path).expanduser()
    if path.exists() and (path.suffix.lower() != suffix or not path.is_file()):
        raise OccupiedError(f"{path} exists and is not a {suffix} file, so it is not replaced. Choose another path.")
    if path.suffix.lower() not in ("", suffix, *ALSO[suffix]):
        raise InputError(
            f"This is written as {suffix[1:].upper()}, so its name cannot end in {path.suffix}. Use {suffix}."
        )
    with atomic_write(path) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.writelines(pieces)
    return path
