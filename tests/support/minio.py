"""A real MinIO with one bucket, named `bucket`."""

import os
import socket
import subprocess
from contextlib import suppress

import requests

from tests.support.runs import wait_until


class Minio:
    def __init__(self, folder, host="127.0.0.1"):
        (folder / "bucket").mkdir(parents=True)
        with socket.create_server((host, 0)) as probe:
            self._folder, self._address = folder, f"{host}:{probe.getsockname()[1]}"
        self.environment = {
            "AWS_ACCESS_KEY_ID": "headway",
            "AWS_SECRET_ACCESS_KEY": "not-a-secret",
            "AWS_ENDPOINT": f"http://{self._address}",
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
        }

    def __enter__(self):
        """It can be started again, with what it held."""
        login = {"MINIO_ROOT_USER": "headway", "MINIO_ROOT_PASSWORD": "not-a-secret"}
        quiet = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
        command = ["minio", "server", f"--address={self._address}", f"--certs-dir={self._folder}-certs", self._folder]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | login | quiet)
        wait_until(self._answers)
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        with suppress(requests.ConnectionError):
            return requests.get(f"http://{self._address}/minio/health/cluster", timeout=10).ok
