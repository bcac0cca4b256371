"""moto's S3 server on loopback, in a thread, with a hook to make it misbehave."""

import logging
import threading
from contextlib import contextmanager

import boto3
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server


class ObjectStore:
    """`requests` lists the (method, path, range) of each request so far."""

    def __init__(self):
        self.requests = []
        self.intercept = lambda environ: None
        self._moto = DomainDispatcherApplication(create_backend_app)
        self.server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server.port}",
            "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{self.server.port}",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=self.environment["AWS_ENDPOINT_URL"],
            aws_access_key_id="testing",
            aws_secret_access_key="testing",
        )

    def put(self, key, content):
        self.client.put_object(Bucket="data", Key=key, Body=content)
        return f"s3://data/{key}"

    def _serve(self, environ, start_response):
        self.requests.append(
            (environ["REQUEST_METHOD"], environ["PATH_INFO"], environ.get("HTTP_RANGE"))
        )
        return (self.intercept(environ) or self._moto)(environ, start_response)


@contextmanager
def object_store():
    """A running store with the empty bucket `data`."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    store = ObjectStore()
    threading.Thread(target=store.server.serve_forever, daemon=True).start()
    try:
        store.client.create_bucket(Bucket="data")
        yield store
    finally:
        store.server.shutdown()
