"""Each of cuDNN's errata bars its engine where it was reported, and nowhere else."""

import pytest

from jax_cudnn_conv._runtime import native

from ..support.driver import small_call

DENSE = {"groups": 1}
VOLUME = DENSE | {"x_size": [2] * 3, "y_size": [2] * 3, "window": [1] * 3}
WIDE = {"dtype": "float16", "inputs": [["x", "float16"], ["w", "float16"]]}


@pytest.mark.parametrize(
    ("op", "changes", "engine", "capability", "version", "source"),
    [
        ("fprop", {}, "eng5", 86, 92301, "#188318"),
        ("fprop", DENSE | {"deterministic": True}, "eng5_k2=1", 90, 92302, "#188318"),
        ("fprop", DENSE, "eng5", 86, 92301, None),
        ("fprop", {}, "eng5", 86, 92300, None),
        ("fprop", {}, "eng5", 86, 92400, None),
        ("fprop", {}, "eng55_k2=1", 86, 92301, None),
        ("fprop", WIDE, "eng5", 86, 92301, None),
        ("fprop", DENSE, "eng58_k2=3", 120, 92900, "#190112"),
        ("dgrad", DENSE, "eng63", 121, 92900, "#190112"),
        ("wgrad", DENSE, "eng63", 120, 92300, "#190112"),
        ("dgrad", DENSE, "eng58_k2=3", 120, 92900, None),
        ("fprop", DENSE, "eng58_k2=3", 100, 92900, None),
        ("fprop", DENSE, "eng58_k2=3", 120, 91900, None),
        ("fprop", VOLUME, "eng23", 90, 91400, "#163539"),
        ("fprop", VOLUME, "eng23", 90, 91500, None),
        ("dgrad", VOLUME, "eng23", 90, 92900, "#171747"),
        ("dgrad", DENSE, "eng23", 90, 92900, None),
        ("wgrad", {"window": [2]}, "eng20_k2=1", 90, 91900, "H100"),
        ("wgrad", {}, "eng20_k2=1", 90, 91900, None),
    ],
)
def test_where_an_engine_is_barred(op, changes, engine, capability, version, source):
    found = native().erratum_source(small_call(op, **changes), engine, capability, version)
    assert source in found if source else found is None
