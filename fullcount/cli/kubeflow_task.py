"""The command of a compiled Kubeflow pipeline's containers. It is not for use by hand."""

import argparse
import json
import logging
import sys

from fullcount.cli import _exit_status

log = logging.getLogger("fullcount.cli")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--node", required=True)
    parser.add_argument("--bundle", required=True)
    parser.add_argument("--executor-input", required=True, type=json.loads)
    parser.add_argument("--beam-arg", action="append", default=[])
    parser.add_argument("--verbose", action="store_true")
    args = parser.parse_args()

    def work() -> None:
        from fullcount.orchestration.kubeflow_node import run_node

        for finding in run_node(args.node, args.bundle, args.beam_arg, args.executor_input):
            log.warning(finding)

    return _exit_status(work, args.verbose)


if __name__ == "__main__":
    sys.exit(main())
