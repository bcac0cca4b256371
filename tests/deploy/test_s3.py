"""The flights job from a prefix that takes more than one page to list."""

import os

import pytest

from tests.deploy import support
from tests.deploy.object_store import object_store

pytestmark = pytest.mark.services

OBJECTS = 1100


def test_a_prefix_of_many_objects_is_counted_exactly_and_an_edit_is_seen(tmp_path):
    header, *rows = support.SAMPLE.read_bytes().splitlines(keepends=True)
    config = support.flights_config(tmp_path, "s3://data/flights")
    with object_store() as store:

        def put(number, lines):
            store.put(f"flights/day={number % 7}/part-{number}.csv", b"".join([header, *lines]))

        for number in range(OBJECTS):
            put(number, rows[number::OBJECTS])
        store.put("flights/_SUCCESS", b"done")
        store.put("flights-old/part-0.csv", header + rows[0])
        environment = {**os.environ, **store.environment}
        store.requests.clear()
        components = support.run(config, env=environment)["components"]
        assert len(store.requests) < 3 * OBJECTS  # One to read each object, one to check it.
        assert components["ExampleGen"]["rows_in"] == len(rows)
        trainer = components["Trainer"]
        assert (trainer["rows_in"], trainer["rows_out"]) == support.trainer_counts()

        store.requests.clear()
        assert support.run(config, env=environment)["components"]["Trainer"]["cached"]
        assert len(store.requests) < 30  # A listing, and the looks for table formats.

        put(0, rows[OBJECTS::OBJECTS])
        again = support.run(config, "--until=ExampleGen", env=environment)["components"]
        assert again["ExampleGen"]["rows_in"] == len(rows) - 1
