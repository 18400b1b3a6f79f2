"""Reports versions, devices and whether kernels can run here, and checks each op's numbers.

Exits with 1 if it finds a fault.
"""

import argparse
import json
import math
import sys
from collections.abc import Sequence

from jax_fused._report.supervisor import make_report
from jax_fused._report.text import as_text


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m jax_fused", description=__doc__)
    parser.add_argument(
        "--all", action="store_true", help="check every variant and dtype, on every GPU"
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--timeout",
        type=float,
        default=300,
        metavar="SECONDS",
        help="how long one step may take before it counts as hung (default: %(default)s)",
    )
    args = parser.parse_args(argv)
    if not 0 < args.timeout < math.inf:
        parser.error(f"--timeout must be a positive number of seconds, but is {args.timeout}.")
    report = make_report(args.timeout, is_all=args.all)
    print(json.dumps(report, indent=1) if args.json else as_text(report))
    return 0 if report["ok"] else 1


if __name__ == "__main__":
    sys.exit(main())
