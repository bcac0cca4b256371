"""The command of a compiled Kubeflow pipeline's containers. It is not for use by hand."""

import argparse
import json
import sys

from fullcount.cli import exit_status
from fullcount.engine import Parallelism
from fullcount.errors import notify


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--node", required=True)
    parser.add_argument("--bundle", required=True)
    parser.add_argument("--executor-input", required=True, type=json.loads)
    parser.add_argument("--beam-arg", action="append", default=[])
    parser.add_argument("--verbose", action="store_true")
    args = parser.parse_args()

    def work() -> None:
        from fullcount.pipeline.kubeflow_pod import run_node

        # The compiler has folded every parallelism setting into these.
        parallelism = Parallelism(beam_args=args.beam_arg)
        for finding in run_node(args.node, args.bundle, parallelism, args.executor_input):
            notify(finding)

    return exit_status(work, args.verbose)


if __name__ == "__main__":
    sys.exit(main())
