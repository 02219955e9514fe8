"""Agreement and the tables, on made-up results."""

import numpy as np
import pytest

from benchmarks.models import agreement, report


def entry(milliseconds, gradient=1.0, **fields):
    return {
        "milliseconds": milliseconds,
        "parameters": 10,
        "outcome": {"loss": [1.0], "gradients": [gradient]},
        "sensitivity": {"loss": 0.0, "gradients": 0.01},
    } | fields


def cells(rows, network):
    (line,) = (text for text in report.summary(rows).splitlines() if text.startswith(f"{network} "))
    return line.replace("|", " ").split()[1:]


@pytest.mark.parametrize("shift", ["constant", "one element"])
def test_sketches_keep_distances(shift):
    rng = np.random.default_rng(1)
    arrays = [rng.standard_normal(size) for size in (7, 40_000, 600)]
    change = np.full(40_000, 0.1) if shift == "constant" else np.eye(1, 40_000, 39_999)[0] * 20
    changed = [arrays[0], arrays[1] + change, arrays[2]]
    found = agreement.errors({"g": agreement.sketch(changed)}, {"g": agreement.sketch(arrays)})
    assert found["g"] == pytest.approx(20 / np.linalg.norm(np.concatenate(arrays)), rel=0.15)


def test_a_line_compares_ours_with_the_faster_lax():
    kernels = {"ours": 0.5, "xla": 1.25, "longest": [[1.25, "xla", "add"], [0.5, "ours", "hopper"]]}
    row = {
        "ours": entry(2, 1.02, temporary_bytes=3 * 2**20, kernels=kernels),
        "lax": entry(8, temporary_bytes=2**20),
        "lax_fused": entry(6, temporary_bytes=2 * 2**20),
        "torch": {"milliseconds": 3, "parameters": 10, "stored": True},
    }
    assert " ".join(cells({"unet": row}, "unet")) == (
        "2.00 8.00 6.00 3.00* 3.00 1.50 1.75 0.50 1.25 - 3 2 1.50 0e+00 2e-02"
    )
    assert report.passed({"unet": row})
    assert report.longest_kernels({"unet": row}, 1).split() == [
        "unet,",
        "ours:",
        "1.250",
        "ms",
        "xla",
        "add",
    ]


def test_the_extras_have_a_mean_of_their_own():
    gains = {"unet": 2, "codec": 8, "mamba": 100}
    text = report.summary({name: {"ours": entry(1), "lax": entry(x)} for name, x in gains.items()})
    assert "over lax: 4.00 (2 measured)" in text
    assert "over lax: 100.00 (1 measured)" in text


@pytest.mark.parametrize("gradient", [1.04, float("nan")])
def test_a_gradient_beyond_rounding_fails(gradient):
    rows = {"unet": {"ours": entry(1, gradient), "lax": entry(2)}}
    assert cells(rows, "unet")[-1] == "WRONG"
    assert not report.passed(rows)


@pytest.mark.parametrize("fused", [{"failure": "no engine"}, entry(1, gradient=2.0)])
def test_a_faulty_fusion_is_reported_but_is_neither_fatal_nor_the_best(fused):
    rows = {"unet": {"ours": entry(2), "lax": entry(4), "lax_fused": fused}}
    assert cells(rows, "unet")[4] == "2.00"
    assert "unet, lax_fused: " in report.summary(rows)
    assert report.passed(rows)


def test_a_twin_with_other_parameters_is_not_compared():
    rows = {"unet": {"ours": entry(2), "torch": {"milliseconds": 1, "parameters": 11}}}
    assert cells(rows, "unet")[5] == "-"
    assert not report.passed(rows)
