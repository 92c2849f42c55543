import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from robots import DataError, UserError
from robots.datasets.compute import compute
from robots.norm_stats import read_norm_stats, to_bytes
from robots.norm_stats.ranges import widened
from robots.norm_stats.summary import Summary, pooled
from robots.transforms import DeltaActions, Normalize
from tests.helpers import open_dataset, record
from tests.vectors import REFERENCE

OPENPI_FILE = REFERENCE / "pi05/assets/demo/tiny_arm/norm_stats.json"


def assert_exact(stats, values):
    expected = values.mean(0), values.std(0), *np.quantile(values, [0.01, 0.99], axis=0)
    np.testing.assert_allclose([stats.mean, stats.std, stats.q01, stats.q99], expected, rtol=1e-9, atol=1e-9)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(rows=st.integers(1, 3000), block=st.integers(7, 900), seed=st.integers(0, 99))
def test_summary_is_exact_for_any_order_and_block_size(rows, block, seed):
    rng = np.random.default_rng(seed)
    noise = rng.standard_normal(rows)
    values = np.column_stack([noise, np.sort(noise), 1e4 - np.sort(noise), rng.integers(0, 3, rows), np.ones(rows)])
    summary = Summary(rows)
    for start in range(0, rows, block):
        summary.add(values[start : start + block])
    assert_exact(summary.result(), values)


def test_statistics_pool_every_step_of_every_chunk_after_the_deltas():
    dataset = open_dataset(record("data", lengths=(5, 3), width=2))
    chunks = [[min(row + step, 4 if row < 5 else 7) + 0.5 for step in range(4)] for row in range(8)]
    expected = np.stack([np.array(chunks) - np.arange(8)[:, None], chunks], axis=-1).reshape(-1, 2)
    stats = compute(dataset, DeltaActions((True, False)), horizon=4)
    assert_exact(stats["actions"], expected)
    assert_exact(stats["state"], np.arange(8.0)[:, None].repeat(2, axis=1))


def test_openpis_file_is_written_back_as_it_was():
    assert json.loads(to_bytes(read_norm_stats(OPENPI_FILE))) == json.loads(OPENPI_FILE.read_text())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(encoding):
    Path("stats.json").write_bytes(OPENPI_FILE.read_text().replace("\n", "\r\n").encode(encoding))
    assert to_bytes(read_norm_stats(Path("stats.json"))) == to_bytes(read_norm_stats(OPENPI_FILE))


@pytest.mark.parametrize("state", ['{"mean": [0]}', '{"mean": [0], "std": [1, 2]}', '{"mean": [NaN], "std": [1]}', "3"])
def test_a_malformed_file_is_refused(state):
    Path("stats.json").write_text(f'{{"norm_stats": {{"state": {state}, "actions": {{"mean": [0], "std": [1]}}}}}}')
    with pytest.raises(DataError, match="compute-norm-stats"):
        read_norm_stats(Path("stats.json"))


def test_broken_json_names_its_line():
    Path("stats.json").write_text('{\n"norm_stats": ,}')
    with pytest.raises(UserError, match="line 2"):
        read_norm_stats(Path("stats.json"))


def test_weighted_statistics_equal_those_of_repeated_data():
    rng = np.random.default_rng(0)
    streams = [rng.standard_normal((4000, 2)), 3 + rng.standard_normal((500, 2)), -9 + rng.standard_normal((40, 2))]
    repeats = np.array([1, 6, 2])
    sizes = repeats * [len(values) for values in streams]
    parts = [Summary(len(values), weight) for values, weight in zip(streams, sizes / sizes.sum(), strict=True)]
    for part, values in zip(parts, streams, strict=True):
        for block in np.array_split(values, 8):
            part.add(block)
    stats, repeated = (
        pooled(parts),
        np.concatenate([values.repeat(count, 0) for values, count in zip(streams, repeats, strict=True)]),
    )
    np.testing.assert_allclose([stats.mean, stats.std], [repeated.mean(0), repeated.std(0)], rtol=1e-12)
    for found, share in ((stats.q01, 0.01), (stats.q99, 0.99)):
        below, up_to = (repeated < found).mean(0), (repeated <= found).mean(0)
        assert (below - 7 / len(repeated) <= share).all()
        assert (share <= up_to + 7 / len(repeated)).all()


@pytest.mark.parametrize("quantiles", [False, True])
def test_flat_dimensions_are_widened_and_no_others(quantiles):
    noise = np.random.default_rng(0).standard_normal(1000)
    values = np.column_stack([np.full(1000, 2.0), 1e-7 * noise, np.arange(1000) < 4, 0.01 * noise])
    summary = Summary(1000)
    summary.add(values)
    stats = widened(summary.result())
    assert np.abs(Normalize({"state": stats}, quantiles).forward({"state": values + 0.01})["state"]).max() < 20
    assert (stats.q01[3], stats.std[3]) == (summary.result().q01[3], summary.result().std[3])
