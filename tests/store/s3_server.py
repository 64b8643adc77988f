"""A real S3 server on loopback, which a test can kill, freeze and start again."""

import json
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

import fsspec

KEY, SECRET = "LENSTESTKEY", "lens-test-secret"
PORT_FLAGS = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]


def free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def options_for(port, secret=SECRET):
    """Return `storage_options` for s3fs, or without it for obstore, which then becomes fsspec's driver of S3.

    A server that has just started can answer with an error, so the drivers try again, but only briefly.
    """
    endpoint = f"http://127.0.0.1:{port}"
    if find_spec("s3fs"):
        few_retries = {"retries": {"total_max_attempts": 2}}
        return {"key": KEY, "secret": secret, "endpoint_url": endpoint, "config_kwargs": few_retries}
    from obstore.fsspec import register

    register("s3")
    access = {"access_key_id": KEY, "secret_access_key": secret, "endpoint": endpoint, "region": "us-east-1"}
    return access | {"client_options": {"allow_http": True}, "retry_config": {"max_retries": 2}}


class S3Server:
    """SeaweedFS with one bucket, `runs`, and one user."""

    def __init__(self, folder):
        self.folder, self.ports = folder, dict(zip(PORT_FLAGS, free_ports(len(PORT_FLAGS)), strict=True))
        self.port = self.ports["s3.port"]
        self.options = options_for(self.port)
        user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))

    def start(self):
        flags = self.ports | {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "dir": ".", "s3.config": "users.json"}
        flags |= {"master.telemetry": "false", "master.peers": "none", "master.volumeSizeLimitMB": 64}
        flags |= {"volume.max": 32, "volume.minFreeSpace": "10MiB", "s3.port.iceberg": 0}
        flags |= {"s3.localSocket": "s3.sock", "filer.localSocket": "filer.sock"}
        command = [shutil.which("weed"), "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
        environment = {"HOME": str(self.folder), "AWS_EC2_METADATA_DISABLED": "true"}
        with (self.folder / "log.txt").open("a") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, env=environment, stdout=log, stderr=log)
        deadline = time.monotonic() + 90
        while not self._takes_a_file():
            is_starting = self.process.poll() is None and time.monotonic() < deadline
            assert is_starting, (self.folder / "log.txt").read_text()[-3000:]
            time.sleep(0.2)

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextmanager
    def frozen(self):
        """Accept connections, and answer none."""
        os.kill(self.process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(self.process.pid, signal.SIGCONT)

    def _takes_a_file(self):
        try:
            fsspec.filesystem("s3", **self.options).pipe_file("runs/ready", b"?" * 4096)  # this makes the bucket
        except Exception:
            return False
        return True
