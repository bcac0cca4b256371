"""A URL's token is used, and is kept nowhere."""

import base64
import io
import json
import re
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fullcount.cli import main
from fullcount.credentials import has_credentials, redacted
from fullcount.pipeline.kubeflow_pod import unpack
from tests.features.support import configure, run

TOKEN = "MadeUp0Token"
PLACES = [
    *("https://host/a.csv?sig={}", "https://host/a.csv?t={}&b=1", "http://host:80/a.csv?{}"),
    *("https://{}@host/a.csv", "https://me:{}@host/a.csv", "https://host/a#access_token={}"),
    *("postgresql+psycopg2://me:{}@db:5432/shop", "mysql://db/shop?user=me&password={}"),
    *("jdbc:sqlserver://db:1433;user=me;password={}", "s3://KEY:{}@bucket/a", "redis://:{}@db"),
    "abfss://lake@account.example/a.csv?sv=2024&sig={}",
]


@given(
    st.sampled_from(PLACES),
    st.text("aZ09%+=_-~/", max_size=12),
    st.sampled_from(["{}", "{}: no such file.", "url='{}'", "({}), and {}."]),
)
def test_a_secret_is_taken_out_wherever_it_stands(place, more, sentence):
    url = place.format(TOKEN + more.replace("/", "" if "//{}@" in place else "/") + TOKEN)
    for text in (sentence.format(url, url), json.dumps(json.dumps({"uri": url}))):
        assert TOKEN not in redacted(text)
        assert redacted(redacted(text)) == redacted(text)
        assert redacted(text) == text.replace(url, redacted(url))


@pytest.mark.parametrize(
    "url",
    [
        *("s3://bucket/day?/k=1/part-?.csv", "abfss://lake@account.example/a", "a.csv?sig=1"),
        *("http://[::1]:80/me@home.csv", "https://host:8080/a@b.csv", "s3://bucket/a#b;c=1.csv"),
    ],
)
def test_other_urls_stay_as_they_are(url):
    assert redacted(url) == url
    assert not has_credentials(url)


def test_a_url_names_the_same_file_with_any_token_and_no_other():
    signed = "https://host/get?id={}&X-Amz-Date={}&X-Amz-Signature={}&Expires={}&se={}"
    first, fresh, other = (redacted(signed.format(n, *t * 4)) for n, t in ("1a", "1b", "2a"))
    assert first == fresh != other


@pytest.fixture
def url(monkeypatch):
    """Of a file that needs a token, and whose server fails for one that ends in `busy`."""
    content = b"x,y\n" + b"".join(b"%d,%d\n" % (n, n % 2) for n in range(200))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            first, _, last = self.headers.get("Range", "bytes=0-")[6:].partition("-")
            body = content[int(first) : int(last or len(content)) + 1]
            status = 503 if self.path.endswith("busy") else 200 if TOKEN in self.path else 403
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", '"1"')
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    monkeypatch.setattr("fullcount.storage.client._PAUSES", ())
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/t.csv?sig={TOKEN}"
        server.shutdown()


def holders(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "t.yaml")
    return [path for path in files if TOKEN.encode() in path.read_bytes()]


def test_a_token_is_in_no_result_or_message_and_a_fresh_one_hits_the_cache(tmp_path, url, capfd):
    first = run(tmp_path, None, input={"path": url})
    second = run(tmp_path, None, input={"path": f"{url}2"})
    assert all(step["cached"] for step in second["components"].values())
    assert TOKEN not in str([first, second])
    config = str(tmp_path / "t.yaml")
    for command in (["check", config], ["lineage", config], ["stats", url, "--json"]):
        assert main(command) == 0
    assert main(["stats", url, url, f"--html={tmp_path}/a.html"]) == 0
    for failing in ({"path": f"{url}busy"}, {"path": url, "where": "error_in(x)"}):
        assert main(["run", str(configure(tmp_path, None, input=failing)), "--verbose"]) == 2
    failing = {"path": url, "derive": {"z": "(x + 2147483600)::INT"}}  # Leaves its work behind.
    assert main(["run", str(configure(tmp_path, None, input=failing))]) == 2
    assert TOKEN not in "".join(capfd.readouterr())
    assert holders(tmp_path) == []


def test_a_compiled_pipeline_carries_no_token(tmp_path, capfd):
    config = configure(tmp_path, None, input={"path": f"https://host/a.csv?b=1&sig={TOKEN}"})
    command = ["compile", str(config), "--target=kubeflow", f"--to={tmp_path}/k.yaml"]
    assert main(command) == 0
    spec = Path(tmp_path, "k.yaml").read_text()
    bundle = re.search(r"--bundle=(\S+)", spec)[1]
    with zipfile.ZipFile(io.BytesIO(base64.b64decode(bundle))) as packed:
        assert TOKEN not in str([spec, *map(packed.read, packed.namelist())])
    assert "defaultValue" not in spec
    assert unpack(bundle, tmp_path / "pod", "https://host/a.csv?new").input.path.endswith("?new")
    configure(tmp_path, "x,y\n", transform={"custom_config": {"db": f"mysql://me:{TOKEN}@db/a"}})
    assert main(command) == 2
    assert TOKEN not in "".join(capfd.readouterr())
