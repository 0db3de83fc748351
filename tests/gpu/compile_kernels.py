"""Compile each kernel for a compute capability, and print its PTX as JSON. It needs no GPU.

It is a script because Triton decides at import whether it compiles or interprets.
"""

import json
import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from nearkin.search.backends import gpu_kernels

POINTER_TYPES = {
    name: pointer_type
    for pointer_type, names in {
        "*fp32": "rows queries",
        "*fp64": "factors centers scales statistics weights distances",
        "*i8": "codes query_codes row_codes",
        "*i16": "query_lists",
        "*i32": "biases row_keys excluded_keys max_dots split_scores thresholds list_sizes "
        "row_indices candidate_counts candidates",
    }.items()
    for name in names.split()
}
NARROW = {"CODE_SIZE": 32, "COLUMN_TILE": 32, "row_keys": None, "excluded_keys": None}
WIDE = {"CODE_SIZE": 384, "COLUMN_TILE": 128}
REFINE = {"SAFE_SQUARE": 1e140, "MIN_SQUARE": 1e-290, "ROW_TILE": 16}
VARIANTS = {
    "quantize_rows": [{"CODE_SIZE": 128, "ROW_TILE": 16}],
    "scan_groups": [NARROW | {"QUERY_TILE": 128}, WIDE | {"QUERY_TILE": 128}],
    "select_groups": [{"GROUP_TILE": 16, "QUERY_TILE": 128}],
    "collect_candidates": [NARROW | {"QUERY_TILE": 16}, WIDE | {"QUERY_TILE": 16}],
    "refine_candidates": [
        REFINE | {"FORMULA": "euclidean", "weights": None},
        REFINE | {"FORMULA": "inner_product", "weights": None},
        REFINE | {"FORMULA": "cosine"},
    ],
}


def compile_kernel(name, constants, capability):
    kernel = getattr(gpu_kernels, name)
    signature = {
        argument: "constexpr" if argument in constants else POINTER_TYPES.get(argument, "i32")
        for argument in kernel.arg_names
    }
    alignments = {
        (position,): [["tt.divisibility", 16]]
        for position, argument_type in enumerate(signature.values())
        if argument_type.startswith("*")
    }
    source = ASTSource(kernel, signature, constants, alignments)
    options = gpu_kernels.REFINE_OPTIONS if name == "refine_candidates" else {}
    return triton.compile(source, GPUTarget("cuda", capability, 32), options)


if __name__ == "__main__":
    results = {
        name: [
            compile_kernel(name, constants, int(sys.argv[1])).asm["ptx"] for constants in variants
        ]
        for name, variants in VARIANTS.items()
    }
    json.dump(results, sys.stdout)
