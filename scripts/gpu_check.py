#!/usr/bin/env python3
"""Check Shardwell's kernels, engine, NCCL and speed on this machine's GPUs, in under 8 minutes.

Needs no network, Ray or downloaded model. Choose cards with CUDA_VISIBLE_DEVICES.
Exits 1 if a check fails. A speed below its target is reported, and is not a failure.
"""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

from gpu_checks.findings import Finding
from gpu_checks.supervisor import SECTIONS, run_sections
from rich.console import Console
from rich.table import Table
from rich.text import Text

STYLES = {"ok": "green", "failed": "bold red", "below target": "yellow", "skipped": "dim"}


def table_of(findings: list[Finding]) -> Table:
    table = Table("Section", "Check", "Result", "Measured", "Target", "Detail")
    for finding in findings:
        measured, target = (
            "" if value is None else f"{value:,.{0 if value >= 100 else 2}f} {finding.unit}"
            for value in (finding.value, finding.target)
        )
        status = Text(finding.status, STYLES[finding.status])
        table.add_row(
            finding.section, Text(finding.name), status, measured, target, Text(finding.detail)
        )
    return table


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tiny", action="store_true", help="tiny shapes on the CPU, needing no GPU"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the findings here")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    options = parser.parse_args()
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: the folder {options.json.parent} does not exist")

    findings = run_sections([name for name in SECTIONS if name in options.only], options.tiny)
    passed = all(finding.status != "failed" for finding in findings)
    if options.json:
        report = {"passed": passed, "tiny": options.tiny, "findings": list(map(asdict, findings))}
        options.json.write_text(json.dumps(report, indent=2) + "\n")
    Console(width=None if sys.stdout.isatty() else 160).print(table_of(findings))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
