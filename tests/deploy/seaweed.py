"""SeaweedFS, a real S3 server, on loopback. It comes from conda-forge, and is kept in .deploy."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import boto3
import botocore.exceptions

from tests.deploy import support

BUCKET = "data"
_KEPT = support.ROOT / ".deploy" / "seaweedfs"


def weed():
    if not (found := shutil.which("weed") or shutil.which(_KEPT / "bin" / "weed")):
        assert shutil.which("micromamba"), "Put SeaweedFS's `weed`, or micromamba, on the PATH."
        support.call("micromamba", "create", "-y", "-p", _KEPT, "-c", "conda-forge", "seaweedfs")
    return found or _KEPT / "bin" / "weed"


class Seaweed:
    def __init__(self, port, ip="127.0.0.1"):
        self.ip = ip
        self.port, self.key, self.secret = port, f"KEY{secrets.token_hex(8)}", secrets.token_hex(20)
        self.client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=f"http://{ip}:{port}",
            aws_access_key_id=self.key,
            aws_secret_access_key=self.secret,
        )

    def variables(self, port=None):
        """`port` is that of a proxy."""
        return {
            "AWS_ENDPOINT_URL": f"http://{self.ip}:{port or self.port}",
            "AWS_ACCESS_KEY_ID": self.key,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def environment(self, port=None):
        return {k: v for k, v in os.environ.items() if not k.startswith("AWS_")} | self.variables(
            port
        )

    def upload(self, files, prefix):
        for file in files:
            self.client.upload_file(str(file), BUCKET, f"{prefix}/{file.name}")
        return f"s3://{BUCKET}/{prefix}"

    def names(self, url):
        """Of the objects below it."""
        prefix = f"{url.split('/', 3)[3]}/"
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        names = (
            entry["Key"].removeprefix(prefix)
            for page in pages
            for entry in page.get("Contents", ())
        )
        return [name for name in names if name and not name.endswith("/")]

    def read(self, url):
        return self.client.get_object(Bucket=BUCKET, Key=url.split("/", 3)[3])["Body"].read()

    def is_ready(self):
        with suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            if not self.client.list_buckets()["Buckets"]:
                self.client.create_bucket(Bucket=BUCKET)
            return self.client.put_object(Bucket=BUCKET, Key="ready", Body=b"yes")


@contextmanager
def seaweed(folder, port=None, ip="127.0.0.1", prefix=()):
    """A running store with the bucket `data`, which only its own credentials open.

    `prefix` is a command that starts it at `ip`, in another network namespace.
    """
    store, data = Seaweed(port or support.free_port(), ip), folder / "seaweed"
    data.mkdir(parents=True)
    credentials = [{"accessKey": store.key, "secretKey": store.secret}]
    user = {
        "name": "tests",
        "credentials": credentials,
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    ports = [
        f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")
    ]
    settings = {name: support.free_port() for name in [*ports, "s3.port.grpc"]} | {
        "ip": ip,
        "dir": data,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 100,
        "s3.port": store.port,
        "s3.port.iceberg": 0,
        "s3.config": folder / "s3.json",
    }
    command = [weed(), "server", "-s3", *(f"-{key}={value}" for key, value in settings.items())]
    with support.service([*prefix, *command], folder / "seaweed.log", cwd=data):
        support.wait_for(lambda: support.is_listening(store.port, ip) and store.is_ready())
        yield store


if __name__ == "__main__":  # Runs a command while a store is up.
    with tempfile.TemporaryDirectory() as temporary, seaweed(Path(temporary)) as running:
        status = subprocess.call(sys.argv[1:], env=running.environment())
    sys.exit(status)
