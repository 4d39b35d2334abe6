import json
import re
import subprocess
import sys
import tempfile
from importlib import import_module

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tests.twins import checks


def compiled(case, capability):
    """Registers, spilled and shared bytes, and whether TF32 is used where the case does not expect it."""
    signature = {
        p.name: "constexpr" if p.is_constexpr else p.annotation_type or case.pointers.get(p.name, "*fp32")
        for p in case.kernel.params
    }
    aligned = {
        (p.num,): [["tt.divisibility", 16]]
        for p in case.kernel.params
        if signature[p.name][0] == "*" and not (p.do_not_specialize or p.do_not_specialize_on_alignment)
    }
    source = ASTSource(case.kernel, signature, case.constants, aligned)
    built = triton.compile(source, GPUTarget("cuda", capability, 32), case.options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(built.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    stray_tf32 = "tf32" in built.asm["ptx"] and not case.tf32
    return {"registers": registers, "spilled": stack, "shared": built.metadata.shared, "tf32": stray_tf32}


mode, module = sys.argv[1:]
if mode == "interpret":
    for check in checks(module):
        check(torch.device("cpu"))
        print(check.__name__)
else:
    cases = import_module(f"tests.twins.{module}").compile_cases()
    print(json.dumps({f"{case.kernel.__name__} {case.constants}": compiled(case, int(mode)) for case in cases}))
