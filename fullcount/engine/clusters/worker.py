"""`fullcount-beam-worker`, which Flink and Spark start on each of their workers.

It does the part of Beam's Docker entry point that a worker with its packages in place still needs.
"""

import argparse
import os

from fullcount.engine.parallelism import tune_own_process
from fullcount.imports import require_extra
from fullcount.storage.mirror import private_folder

PROGRAM, LOG_NAME = "fullcount-beam-worker", "beam-worker.log"


def main() -> None:
    parser = argparse.ArgumentParser(description="Flink and Spark start this on their workers.")
    parser.add_argument("--id", required=True)
    parser.add_argument("--provision_endpoint", required=True)
    args, _ = parser.parse_known_args()
    with open(private_folder() / LOG_NAME, "a") as log:  # The engine discards what is printed.
        os.dup2(log.fileno(), 2)
    require_extra("beam", "A worker")
    tune_own_process()

    import grpc
    from apache_beam.portability.api import beam_provision_api_pb2, beam_provision_api_pb2_grpc
    from apache_beam.runners.worker import sdk_worker_main
    from google.protobuf import json_format

    with grpc.insecure_channel(args.provision_endpoint) as channel:
        service = beam_provision_api_pb2_grpc.ProvisionServiceStub(channel)
        request = beam_provision_api_pb2.GetProvisionInfoRequest()
        job = service.GetProvisionInfo(request, metadata=[("worker_id", args.id)]).info
    os.environ.update(
        WORKER_ID=args.id,
        PIPELINE_OPTIONS=json_format.MessageToJson(job.pipeline_options),
        CONTROL_API_SERVICE_DESCRIPTOR=str(job.control_endpoint),
        LOGGING_API_SERVICE_DESCRIPTOR=str(job.logging_endpoint),
        RUNNER_CAPABILITIES=" ".join(job.runner_capabilities),
    )
    sdk_worker_main.main([])
