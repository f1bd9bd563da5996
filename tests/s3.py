"""A real S3 server on loopback, which is moto's. Import the fixture `s3` into a test module to use it."""

import os
import signal
import subprocess
import sys
import uuid
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import pytest

KEY, SECRET = "dummy-key-id", "dummy-secret-4f9a71"
_SERVE = """
import logging, sys
from moto.server import ThreadedMotoServer
logging.disable(logging.INFO)
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""


class Server(NamedTuple):
    """`environment` points a client at the server. Ranks that are already running must be given it."""

    process: subprocess.Popen
    environment: dict[str, str]

    def new_bucket(self):
        from data_utils.storage import open_file_system

        files, bucket = open_file_system(f"s3://bucket-{uuid.uuid4().hex[:8]}")
        files.mkdir(bucket)
        return f"s3://{bucket}"

    def suspend(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)


@contextmanager
def serving():
    """Run a server, and point this process's environment at it."""
    with subprocess.Popen(
        [sys.executable, "-c", _SERVE], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{int(process.stdout.readline())}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        try:
            with mock.patch.dict(os.environ, environment):
                yield Server(process, environment)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def s3():
    import fsspec

    fsspec.get_filesystem_class("s3").clear_instance_cache()  # An instance keeps its endpoint.
    with serving() as server:
        yield server
