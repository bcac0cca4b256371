"""A server in a process of its own, and a plain client."""

import http.client
import json
import subprocess
import sys
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families


@dataclass
class Running:
    process: subprocess.Popen
    address: str
    log: Path

    def connect(self):
        return closing(http.client.HTTPConnection(self.address, timeout=60))

    def __call__(self, path, body=None, headers=None):
        """The status, and the JSON or the text."""
        body = body if isinstance(body, bytes | None) else json.dumps(body)
        with self.connect() as connection:
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            reply = connection.getresponse()
            text, is_json = reply.read().decode(), "json" in reply.getheader("Content-Type")
            assert reply.getheader("Model-Version")
            return reply.status, json.loads(text) if is_json else text

    def metrics(self, headers=None):
        families = text_string_to_metric_families(self("/metrics", None, headers)[1])
        return {
            (s.name, *s.labels.values()): s.value for family in families for s in family.samples
        }


@contextmanager
def serving(target, log, *flags, python=sys.executable, **options):
    command = [python, "-m", "fullcount", "serve", target, "--port=0", *flags]
    with log.open("w") as file:
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=file, text=True, **options
        )
    with process:
        try:
            url = process.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:"), log.read_text()
            yield Running(process, url.removeprefix("http://"), log)
        finally:
            process.kill()
