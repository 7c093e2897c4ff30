"""Buckets: a real S3 server on loopback (SeaweedFS), and one in this process's memory."""

import itertools
import json
import os
import socket
import subprocess
from random import SystemRandom

import fsspec

from tests.rigs import needs
from tests.rigs.processes import wait_until

KEY, SECRET = "made-up", "made-up-secret"


def _is_free(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


class Memory:
    options = None
    fs = fsspec.filesystem("memory")

    def url(self):
        return f"memory://runs/{os.urandom(8).hex()}"


class Server:
    def __init__(self, folder):
        self._program = needs.program("weed")
        self._folder = folder
        self._runs = itertools.count()
        # Each of its four services also listens 10,000 higher.
        while True:
            self._ports = SystemRandom().sample(range(11_000, 20_000), 4)
            if all(_is_free(port + step) for port in self._ports for step in (0, 10_000)):
                break
        self.endpoint = f"http://127.0.0.1:{self._ports[3]}"
        self.options = {"endpoint_url": self.endpoint, "key": KEY, "secret": SECRET}
        self.environment = os.environ | {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def url(self):
        # A machine has one lock for each URL, whichever server that URL is on.
        return f"s3://runs/{self._ports[3]}-{next(self._runs)}"

    def start(self):
        import s3fs

        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        services = zip(("master", "volume", "filer", "s3"), self._ports, strict=True)
        flags = "ip=127.0.0.1 ip.bind=127.0.0.1 s3.ip.bind=127.0.0.1 s3 s3.port.iceberg=0 dir=."
        flags += " s3.config=s3.json master.telemetry=false master.volumeSizeLimitMB=64"
        flags += " volume.preStopSeconds=0 volume.max=40"
        command = [f"-{flag}" for flag in flags.split()] + [f"-{s}.port={p}" for s, p in services]
        with (self._folder / "server.log").open("a") as log:
            self._process = subprocess.Popen(
                [self._program, "server", *command], cwd=self._folder, stdout=log, stderr=log
            )
        self.fs = s3fs.S3FileSystem(use_listings_cache=False, **self.options)

        def works():
            assert self._process.poll() is None, (self._folder / "server.log").read_text()[-3000:]
            if _is_free(self._ports[3]):
                return False
            try:
                self.fs.makedirs("runs", exist_ok=True)
                self.fs.pipe_file("runs/probe", b"x")
            except Exception:
                return False
            return True

        wait_until(works)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def __enter__(self):
        self._folder.mkdir(exist_ok=True)
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        user = {"name": "tests", "credentials": credentials, "actions": ["Admin"]}
        (self._folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
