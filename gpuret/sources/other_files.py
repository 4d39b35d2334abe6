"""Files that are given for a list or for vectors and are neither: what they are, and how to convert them."""

import re

from gpuret.decode import sniff
from gpuret.runtime.errors import GpuretError
from gpuret.sources import storage

HEAD_BYTES = 1 << 16
_COCO = re.compile(rb'\{.*"(annotations|images|categories|licenses)"\s*:\s*\[\s*\{', re.DOTALL)
_YOLO_LINE = re.compile(rb"\d+( +[01]\.\d+){4,}")
_TABLE = "a CSV file with the columns path and label"


def refuse_other_kind(path: str, head: bytes, wanted: str) -> None:
    """Raise GpuretError if a file that starts with these `HEAD_BYTES` is of a known kind other than the `wanted`."""
    name, text = storage.suffix_name(path), head.removeprefix(b"\xef\xbb\xbf").strip()
    lines = text.splitlines()[:10]
    if sniff(head) and (b"\0" in head or name.endswith((".ppm", ".pgm", ".pbm"))):  # a list may start with "P1 0"
        kind, remedy = "a picture", "give pictures, or their folder, to gpuret index"
    elif head.startswith(b"\x89HDF\r\n"):
        kind, remedy = "an HDF5 file", "read it with h5py, and save vectors with numpy.save, and keys or labels as CSV"
    elif name.endswith((".xlsx", ".xls", ".ods")):
        kind, remedy = "a spreadsheet", "save it as CSV UTF-8"
    elif name.endswith(".json") and _COCO.match(text):
        kind, remedy = "a file of COCO annotations", f"write each image's file_name and one category to {_TABLE}"
    elif (lines and all(_YOLO_LINE.fullmatch(line.strip()) for line in lines)) or (
        name.endswith((".yaml", ".yml")) and re.search(rb"(?m)^names:", text)
    ):
        kind, remedy = "a file of YOLO annotations", f"write each picture and one class to {_TABLE}"
    elif name.endswith(".json") and text.startswith((b"{", b"[")):
        kind, remedy = "a JSON file", "save it as CSV, or as .jsonl with one object on each line"
    else:
        return
    raise GpuretError(f"{path} is {kind}, not {wanted}; {remedy}")
