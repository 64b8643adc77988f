"""A store in memory, `vault://user:password@host/…`, that can fail as a real one does."""

import threading
import uuid

import fsspec
from fsspec.implementations.memory import MemoryFileSystem

PASSWORD, TOKEN = "pass/w@rd-in-url", "token-in-options"


class Vault(MemoryFileSystem):
    """While `is_down` it fails, and names its credentials. While `answers` is cleared it hangs."""

    protocol = ("vault", "memory")
    is_down = False
    answers = threading.Event()

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("vault://").rpartition("@")[2])

    def _answer(self):
        self.answers.wait()
        if self.is_down:
            raise ConnectionError(f"login with {PASSWORD} and {self.storage_options.get('token')} failed")

    def info(self, path, **options):
        self._answer()
        return super().info(path, **options)

    def cat_file(self, path, *arguments, **options):
        self._answer()
        return super().cat_file(path, *arguments, **options)

    def pipe_file(self, path, *arguments, **options):
        self._answer()
        return super().pipe_file(path, *arguments, **options)


def new_folder():
    """Return the URL of an empty folder, with a password in it."""
    return f"vault://user:{PASSWORD}@{uuid.uuid4().hex}/runs"


Vault.answers.set()
fsspec.register_implementation("vault", Vault, clobber=True)
