"""python -m bench [SUITE...]"""

import argparse
import math
import os
import sys
import time
import traceback
import warnings
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import torch

from bench.harness import Run
from gpuret.kernels.fallback import STRICT
from gpuret.runtime.device import Resources

SUITES = {
    "copula": "the copula's accuracy and kernels against SciPy, pytorch_wavelets and torch.compile",
    "operations": "every method and operation, through Python and the command line, beside peers and floors",
    "functional": "the public functions on tensors, beside pytorch_wavelets, PyWavelets and SciPy",
    "papers": "both papers' tables, curves and other claims",
    "signature": "the signature against ResNet-50, and under growth, diffusion and rotation (needs the networks extra)",
    "scale": "shortlists, ranks, peak memory, and a million rows",
    "ingest": "the way from files to rows, beside a plain pool of decoders",
    "remote": "tar shards from S3 beside the disk, and single files with latency beside a DataLoader",
    "gpu": "the GPU figures in under eight minutes",
    "tasks": "how well and how quickly locate, classify, outliers and cluster answer",
    "embeddings": "dinov2 beside transformers, imported vectors beside faiss, and compare (needs the networks extra)",
    "vectors": "importing a million vectors from shards, within --memory",
    "duplicates": "finding copies and sparing look-alikes, beside pHash, PDQ and DINOv2-small",
}
DEFAULT = ["copula", "operations"]


def main(arguments: Sequence[str] | None = None) -> None:
    listing = "\n".join(f"  {name:12}{about}" for name, about in SUITES.items())
    parser = argparse.ArgumentParser(
        "python -m bench", epilog=f"suites:\n{listing}", formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "suites", nargs="*", default=DEFAULT, metavar="SUITE[.MEASURE]", help=f"default: {' '.join(DEFAULT)}"
    )
    parser.add_argument("--device", default="auto")
    parser.add_argument("--data", default=os.environ.get("GPURET_DATA"), help="default: $GPURET_DATA")
    parser.add_argument("-o", "--output", type=Path, help="default: bench/results/DEVICE")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the size of measures that can vary (1)")
    args = parser.parse_args(arguments)
    wanted = [name.partition(".") for name in args.suites]
    if not args.data or any(suite not in SUITES for suite, _, _ in wanted):
        parser.error(f"set GPURET_DATA (see docs/performance.md), and choose suites from {', '.join(SUITES)}")
    device = Resources.choose(args.device).device
    name = torch.cuda.get_device_name(device).lower().replace(" ", "-") if device.type == "cuda" else "cpu"
    run = Run(
        device, Path(args.data).resolve(), args.output or Path(__file__).parent / "results" / name, scale=args.scale
    )
    run.output.mkdir(parents=True, exist_ok=True)
    warnings.filterwarnings("ignore", "pkg_resources")
    os.environ[STRICT] = "1"  # a twin's time must never be recorded as its kernel's, here or in a child process
    failed = [name for suite, _, only in wanted for name in _run_suite(run, suite, only)]
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


def _run_suite(run: Run, suite: str, only: str) -> list[str]:
    """Run a suite's measures, or `only` one, and return those that failed. None begins after the suite's MINUTES."""
    module, failed, start = import_module(f"bench.{suite}"), [], time.monotonic()
    for measure in module.MEASURES:
        name, began = f"{suite}.{measure.__name__}", time.monotonic()
        if only not in ("", measure.__name__):
            continue
        if began - start > 60 * getattr(module, "MINUTES", math.inf):
            failed.append(f"{name} (out of time; run it alone)")
            continue
        try:
            measure(run)
        except Exception:
            traceback.print_exc()
            failed.append(name)
            run.rows.clear()
        else:
            run.write(suite, measure.__name__)
        print(f"{name} took {time.monotonic() - began:.0f} s", flush=True)
    return failed


if __name__ == "__main__":
    main()
