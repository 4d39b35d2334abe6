"""Importing a million vectors from 100 shards: the time, and the peak of memory."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bench.harness import Run, spawn

SHARDS, DIMS, MEMORY = 100, 512, "512M"
_IMPORTER = """
import json, os, sys, time, psutil, pyarrow.parquet
from gpuret import import_vectors
before, began = psutil.Process().memory_info().rss, time.perf_counter()
import_vectors(sys.argv[1], sys.argv[2], memory=sys.argv[3])
print(json.dumps([time.perf_counter() - began, before]), flush=True)
os._exit(0)  # unloading torch would add to the peak
"""


def write_shards(folder: Path, kind: str, rows: int) -> Path:
    """Random vectors with paths for keys: in "parquet" files, or in "npy" files with parquet files beside them."""
    random = np.random.default_rng(0)
    for shard in range(SHARDS):
        x = random.random((rows, DIMS), np.float32)
        columns = {"image_path": [f"pictures/{shard:04}/{shard * rows + row:09}.jpg" for row in range(rows)]}
        if kind == "npy":
            np.save(folder / f"img_emb_{shard}.npy", x)
            pq.write_table(pa.table(columns), folder / f"metadata_{shard}.parquet")
        else:
            vectors = pa.ListArray.from_arrays(np.arange(rows + 1) * DIMS, x.ravel())
            pq.write_table(pa.table(columns | {"embedding": vectors}), folder / f"part-{shard}.parquet")
    return folder


def shards(run: Run) -> None:
    """Memory is resident size, keys and mapped files included, less that of Python and the libraries."""
    rows = max(1, int(10**6 * run.scale) // SHARDS)
    for kind in ("npy", "parquet"):
        folder, index = write_shards(run.scratch(), kind, rows), run.scratch()
        for into in ("a new index", "the same again"):
            done = spawn(["-c", _IMPORTER, str(index), str(folder), MEMORY])
            seconds, before = json.loads(done.printed.splitlines()[-1])
            run.record(
                f"import_vectors of {SHARDS} shards",
                kind=kind,
                into=into,
                vectors=SHARDS * rows,
                dims=DIMS,
                memory=MEMORY,
                seconds=seconds,
                peak_mib=(done.peak_bytes - before) / 2**20,
            )


MEASURES = [shards]
