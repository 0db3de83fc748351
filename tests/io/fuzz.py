"""A seeded mutation fuzzer for the parsers that nearkin has itself.

    python -m tests.io.fuzz arff --seconds 600 --seed 1 --memory-gb 3

Reading a mutated file must succeed or raise ValueError. A mutated model gets a valid checksum, so
that the checks behind it are reached. If it loads it is also queried: that may raise any
exception, but must not crash the process.
"""

import argparse
import faulthandler
import json
import logging
import random
import re
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from nearkin import load, read_table, save
from nearkin.io.models.container import write_arrays

SEEDS = {
    "arff": [
        b"% c\n@relation r\n@attribute 'a b' numeric\n@attribute c {u,'v w','?'}\n"
        b'@attribute s string\n@attribute d date "dd/MM/yyyy HH:mm"\n@data\n'
        b"1.5,u,'it\\'s',\"01/02/2024 10:30\",{5}\n?,'v w',x,? % why\n{0 2, 1 '?', 3 ?}, {2}\n",
        b"@relation r\n@attribute a real [1.0, 5.0]\n@attribute d date\n@attribute c {p, n}\n"
        b"@inputs a\n@outputs c\n@data\n1.5, 2024-01-31T10:00:00, n\n4 ? p\n",
    ],
    "libsvm": [b"# c\n+1 qid:1 1:0.5 3:2 # d\n\n-1 qid:2 2:1e-1 40:nan\n2.5\t7:1\t\n"],
    "ts": [
        b"# c\n@problemName w\n@timeStamps false\n@classLabel true a b\n@data\n"
        b"0.5,1,?:2,3,4:a\n1e3,2,3:4,NaN,6:b\n",
        b"@problemName w\n@univariate true\n@classLabel false\n@data\n1,2,3\n4,5,6\n",
    ],
}
FORMATS = [*SEEDS, "model"]
TOKENS = [
    *rb"""{ } , : ? ' " \ % # @ @data @attribute date yyyy nan inf -1 0 1e999 1e-999""".split(),
    *(b"\n", b"\r", b"\t", b" ", b"\0", b"\xff", "é٣".encode(), b"99999", b"9" * 30, b"a" * 5000),
]
JSON_VALUES = [None, True, -1, 0, 1, 2**31, 2**70, 1e308, "", "a", [], {}, [[]], {"float": "nan"}]
CASE_TIMEOUT = 300  # seconds, which allows for compiling a kernel


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        start = rng.randrange(len(data) + 1)
        end = start + rng.choice([0, 0, 1, 1, 3, 20, len(data)])
        other = rng.randrange(len(data) + 1)
        copied = data[other : other + rng.randint(1, 40)] * rng.choice([1, 1, 1, 200])
        data[start:end] = rng.choice([b"", rng.choice(TOKENS), rng.choice(TOKENS), copied])
    return bytes(data)


def mutate_description(node, rng):
    """Replace, remove or copy one randomly chosen value of a JSON tree."""
    slots, pending = [], [node]
    while pending:
        container = pending.pop()
        keys = list(container) if isinstance(container, dict) else range(min(len(container), 8))
        slots += [(container, key) for key in keys]
        pending += [container[key] for key in keys if isinstance(container[key], dict | list)]
    (container, key), (donor, donor_key) = rng.choice(slots), rng.choice(slots)
    if rng.random() < 0.15:
        del container[key]
    else:
        container[key] = json.loads(json.dumps(rng.choice([*JSON_VALUES, *[donor[donor_key]] * 5])))


def mutate_array(array, rng):
    flat = array.ravel().copy()
    if flat.size:
        value = rng.choice([-1, 0, 1, 200, 2**31 - 1, np.nan, np.inf])
        flat[rng.randrange(flat.size)] = np.array(value).astype(flat.dtype)
    dtype = rng.choice([np.uint8, np.int32, np.int64, np.float32, np.float64, bool])
    candidates = [array[:-1], array[:0], array[..., :-1], array.T, array[None], array.astype(dtype)]
    return np.ascontiguousarray(rng.choice([*candidates, *[flat.reshape(array.shape)] * 4]))


def write_model_case(sample, path, rng):
    if rng.random() < 0.1:  # the container itself
        data = sample.read_bytes()
        path.write_bytes(mutate_bytes(data[:600], rng) + data[600:])
        return
    arrays = load_file(sample)
    description = json.loads(arrays.pop("description").tobytes())
    del arrays["sha256"]
    if arrays and rng.random() < 0.5:
        name = rng.choice(sorted(arrays))
        arrays[name] = mutate_array(np.atleast_1d(arrays[name]), rng)
    else:
        mutate_description(description["model"], rng)
    arrays["description"] = np.frombuffer(json.dumps(description).encode(), np.uint8)
    version = re.search(rb'"nearkin_format":"(\d+)"', sample.read_bytes())[1]
    with path.open("wb") as file, pytest.MonkeyPatch.context() as patch:
        patch.setattr("nearkin.io.models.container.FORMAT_VERSION", int(version))
        write_arrays(arrays, file)


def list_model_samples(directory):
    """Return the format 1 sample files, and the same models in the current format."""
    from tests.io.saved_models import SAMPLE_DIRECTORY

    samples = sorted((SAMPLE_DIRECTORY / "format-1").glob("*.nearkin"))
    for sample in samples:
        save(load(sample), directory / sample.name)
    return samples + [directory / sample.name for sample in samples]


def run_fuzzer(format_name, directory, seed, seconds=np.inf, max_cases=np.inf, query=False):
    """Return the number of cases, the number that were read, and a traceback for each failure."""
    rng, path, failures = random.Random(seed), directory / "case", {}
    samples = list_model_samples(directory) if format_name == "model" else SEEDS[format_name]
    deadline, case_count, read_count = time.monotonic() + seconds, 0, 0
    while case_count < max_cases and time.monotonic() < deadline:
        case_count += 1
        sample = rng.choice(samples)
        with warnings.catch_warnings(action="ignore"):
            if format_name == "model":
                write_model_case(sample, path, rng)
            else:
                path.write_bytes(mutate_bytes(sample, rng))
            if query:
                faulthandler.dump_traceback_later(CASE_TIMEOUT, exit=True)
            try:
                result = (load if format_name == "model" else read_table)(path)
            except ValueError:
                continue
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # a panic in Polars is not an Exception
                frames = traceback.extract_tb(error.__traceback__)
                location = [frame[:2] for frame in frames if "nearkin" in frame.filename][-1:]
                report = f"{path.read_bytes()[:400]!r}\n{traceback.format_exc(-3)}"
                failures.setdefault(str(location), report)
                continue
            read_count += 1
            if query and format_name == "model":
                from tests.io.saved_models import compute_answers

                with suppress(Exception):
                    compute_answers(result, sample.stem)
    faulthandler.cancel_dump_traceback_later()
    return case_count, read_count, list(failures.values())


def main():
    import resource

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format", choices=FORMATS)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--memory-gb", type=float, default=3)
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (int(options.memory_gb * 2**30),) * 2)
    logging.disable()
    faulthandler.enable()
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="nearkin-fuzz-") as name:
        print(f"After a crash, the case is left in {name}.", flush=True)
        case_count, read_count, failures = run_fuzzer(
            options.format, Path(name), options.seed, options.seconds, query=True
        )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(*failures, sep="\n")
    print(
        f"{options.format}: {case_count:,} cases, {read_count:,} read, {len(failures)} failures, "
        f"{time.monotonic() - start:.0f} s, {time.process_time():.0f} CPU s, peak {peak:.0f} MB"
    )
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
