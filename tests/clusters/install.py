"""Installs the engines, their job servers and two light environments into .deploy."""

import os
import sys
from pathlib import Path

from tests.deploy.seaweed import weed
from tests.deploy.support import ROOT, UV, call

BEAM, FLINK, SPARK = "2.77.0", "1.20.5", "3.5.10"
# The Spark that Beam's runner names, and so that of its published job server.
_JOB_SERVERS_SPARK = "3.5.0"
KEPT = ROOT / ".deploy" / "clusters"
FLINK_HOME, SPARK_HOME = KEPT / "engines" / "pyflink", KEPT / "engines" / "pyspark"
# Each worker gets a copy of these, or it would spend a minute compiling them.
KERNELS = KEPT / "kernels"
# TensorFlow's S3 file system, which TFX's stock components need.
TENSORFLOW_IO = KEPT / "tensorflow-io"


def python_with(extra):
    """The Python of a light install with the `s3` extra and this one."""
    return KEPT / extra / "bin" / "python"


def job_server(engine):
    return KEPT / f"{engine}-{BEAM}" / "job-server.jar"


def install():
    weed()
    pip = [UV, "pip", "install", "--compile-bytecode", "--python"]
    for extra in ("beam", "dask"):
        call(UV, "venv", "--allow-existing", "--python", sys.executable, KEPT / extra)
        call(*pip, KEPT / extra, "--editable", f"{ROOT}[{extra},s3]", f"apache-beam=={BEAM}")
    call(
        python_with("beam"),
        "-m",
        "fullcount.warm_up",
        env=os.environ | {"NUMBA_CACHE_DIR": str(KERNELS)},
    )
    engines = [f"apache-flink=={FLINK}", f"apache-flink-libraries=={FLINK}", f"pyspark=={SPARK}"]
    call(*pip, sys.executable, "--no-deps", "--target", KEPT / "engines", *engines)
    call(*pip, sys.executable, "--no-deps", "--target", TENSORFLOW_IO, "tensorflow-io==0.37.1")
    for engine in ("flink", "spark"):
        if not (jar := job_server(engine)).exists():
            versions = f"-Dbeam.version={BEAM}", f"-Dspark.version={_JOB_SERVERS_SPARK}"
            project = "--file", Path(__file__).with_name("job_server.xml"), f"-P{engine}"
            call("mvn", "--batch-mode", *project, *versions, f"-Dfolder={jar.parent}", "package")


if __name__ == "__main__":
    install()
