import functools

import pytest

from tests.clusters import engines, network
from tests.clusters.install import python_with
from tests.deploy.stored_jobs import Job


@pytest.fixture(scope="session")
def hosts(tmp_path_factory):
    with network.network(tmp_path_factory.getbasetemp()) as running:
        yield running


@pytest.fixture(scope="session")
def store(hosts):
    with network.store_on(hosts) as running:
        yield running


@pytest.fixture(scope="session")
def jobs(store, tmp_path_factory):
    folder = tmp_path_factory.mktemp
    return functools.cache(lambda name: Job.named(name, store, folder(name), python_with("beam")))


@pytest.fixture(scope="session", params=engines.ENGINES)
def engine(request, hosts, store):
    with engines.engine(request.param, hosts, store) as running:
        yield running


@pytest.fixture
def machine(engine, store, tmp_path):
    return functools.partial(engines.machine, store, tmp_path, engine.python)
