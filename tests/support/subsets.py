"""Chooses the tests that get the markers `quick` and `oldest`, so new tests need no marking."""

import zlib
from collections import defaultdict

# One in this many of a test's cases is taken, by the first prefix that its id has. 0 takes none.
STRIDES = {
    "quick": {
        "tests/runtime/": 0,
        "tests/test_documents.py::test_notebook": 0,
        "tests/primitives/test_transformations.py::test_the_persistent": 0,
        "": 16,
    },
    # These lean on the parts of JAX that change between releases.
    "oldest": {
        "tests/accelerate/test_keras.py::test_the_recipe": 1,
        "tests/accelerate/test_keras.py": 0,
        "tests/accelerate/": 3,
        "tests/api/test_sharding.py": 1,
        "tests/primitives/": 2,
        "": 8,
    },
}


def choose(items, strides):
    """Unless its stride is 0, every test gives at least one case, and always the same ones."""
    cases = defaultdict(list)
    for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
        cases[item.nodeid.partition("[")[0]].append(item)
    for test, its_cases in cases.items():
        if stride := next(n for prefix, n in strides.items() if test.startswith(prefix)):
            yield from its_cases[::stride]
