import csv
import io
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import registry
import trainers
from tests.trainers.studies.fakes import write_group, write_run
from trainers.runs.glance import Glance
from trainers.studies import intervals

A, B, C = [1.0, 1.4, 0.7], [0.5, 0.95, 0.2], [1.3, 0.6, 1.1, 0.9]


@pytest.fixture
def study():
    write_group("a", A)
    write_group("b", B, "--batch-size=8")
    write_group("c", C, "--batch-size=16", seeds=[2, 3, 4, 5])


@pytest.mark.usefixtures("study")
def test_the_intervals_are_scipys_and_noise_is_called_noise(book):
    found = book.json("compare", "--metric=val_loss")
    assert [(own["label"], own["n"]) for own in found["groups"]] == [
        ("batch_size=32", 3),
        ("batch_size=8", 3),
        ("batch_size=16", 4),
    ]
    tests = [stats.ttest_1samp(own, 0) for own in (A, B, C)] + [
        stats.ttest_rel(B, A),
        stats.ttest_ind(C, A, equal_var=False),
    ]
    for own, test in zip(found["groups"] + found["differences"], tests, strict=True):
        assert (own["low"], own["high"]) == pytest.approx(tuple(test.confidence_interval()), rel=1e-12)
    assert ([own["paired"] for own in found["differences"]], found["warnings"]) == ([True, False], [])
    said = book("compare", "--plot=bands.pdf")
    assert "batch_size=8: val_loss is lower than with batch_size=32" in said
    assert "batch_size=16: the difference from batch_size=32 is within the noise" in said
    assert Path("bands.pdf").read_bytes().startswith(b"%PDF")
    assert book.json("compare", "--baseline=16")["groups"][0]["n"] == 4


@pytest.mark.parametrize("other_seeds", [range(3), range(3, 8)])
def test_one_comparison_in_twenty_claims_a_difference_that_is_not_there(other_seeds):
    rng = np.random.default_rng(0)

    def claims():
        luck = rng.normal(size=8)  # which a seed brings to both sides
        sides = [{seed: luck[seed] + rng.normal() for seed in seeds} for seeds in (other_seeds, range(3))]
        return intervals.of_difference(*sides)[0].excludes_zero

    assert 0.04 < np.mean([claims() for _ in range(5000)]) < 0.06


def test_what_limits_a_comparison_is_said(book):
    write_group("a", A)
    write_group("b", B[:1], "--data.use-delta-joint-actions")
    write_run("b1", 0, "--seed=1", "--data.split-seed=0", "--data.use-delta-joint-actions", state="stopped")
    write_run("z", 9, "--seed=0", "--data.split-seed=0")
    found = book.json("compare")
    assert [(own["n"], own["mean"]) for own in found["groups"]] == [(3, pytest.approx(np.mean(A))), (1, B[0])]
    for part in ("repeat a seed", "1 unfinished run(s)", "not comparable", "One seed"):
        assert sum(part in text for text in found["warnings"]) == 1
    assert "Did you mean val_loss" in book("compare", "--metric=val_los", status=2)


def test_a_field_of_operation_makes_groups_only_where_it_alone_tells_runs_apart():
    write_group("a", A)
    write_run("a3", 1, "--seed=3", "--data.split-seed=0", "--num-workers=7")
    assert [own["n"] for own in trainers.compare().groups] == [4]
    write_group("t", B, "--backend=torch")
    assert [own["label"] for own in trainers.compare("a[012]", "t*").groups] == ["backend=jax", "backend=torch"]


def test_a_users_text_stays_text_in_every_format(book):
    write_group("a", A, "--data.default-prompt=x")
    write_group("b", B, "--data.default-prompt=a|b <i>")
    assert r"a\|b \<i\>" in book("compare", "--format=markdown")
    assert "&lt;i&gt;" in trainers.compare()._repr_html_() + trainers.runs()._repr_html_()
    assert "<i>" not in trainers.runs()[-1].config._repr_html_() + trainers.runs()[-1]._repr_html_()
    book("compare", "--format=csv")
    assert float(list(csv.DictReader(io.StringIO(book.printed.out)))[1]["difference"]) < 0
    assert registry.tables.as_csv(["a"], [["=1+1"], ["@x"], [-1.5]]) == "a\n'=1+1\n'@x\n-1.5\n"


@pytest.mark.usefixtures("study")
def test_runs_are_filtered_sorted_and_tagged_and_fit_the_terminal(book, monkeypatch):
    def names(*flags):
        return [row["name"].removeprefix("demo/") for row in book.json("runs", *flags)]

    write_run("d", 0.1, "--tags", "old", "x y", state="failed")
    book("tag", "demo/b*", "good")
    book("tag", "d", "old", "--remove", "--notes=broke")
    assert names("--state=failed") == names("--tag=x y") == ["d"]
    assert names("--tag=old") == []
    assert names("--tag=good", "--sort=val_loss") == ["b2", "b0", "b1"]
    assert names("--where=batch_size=16", "--where", "seed=3") == ["c3"]
    assert len(names("--where=lr_schedule.peak_lr=15e-4", "--where=data.robot=pointer")) == 11
    assert "Did you mean batch_size" in book("runs", "--where=batch_sise=1", status=2)
    [row] = book.json("runs", "d")
    assert (row["notes"], row["disk_bytes"]) == ("broke", sum(map(os.path.getsize, Path(row["path"]).iterdir())))
    assert row["fingerprint"] == registry.fingerprint(trainers.Run(row["path"]).config)
    monkeypatch.setenv("COLUMNS", "50")
    assert max(map(len, book("runs", "demo").splitlines())) <= 50


@pytest.mark.usefixtures("study")
def test_runs_become_a_data_frame():
    found = trainers.runs("a*", "b*")
    assert (len(found), found[0].latest["val_loss"]) == (6, A[0])
    assert found.to_pandas().groupby("batch_size")["val_loss"].mean().to_dict() == pytest.approx(
        {32: np.mean(A), 8: np.mean(B)}
    )
    assert len(found.to_pandas(history=True)) == 6 * 4
    assert trainers.compare(found).differences[0]["paired"]


def test_a_glance_finds_what_reading_all_rows_would():
    run = write_run("a", 1, steps=500)
    with (run.path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 600, "loss": 3, "rare": 4}\n{"step": 700, "loss": 5}\n{"step": 800, "lo')
    with Glance.at(run.path / "metrics.jsonl") as glance:
        assert glance.latest(["rare", "absent"]) == run.latest
        assert [glance.row_of(row["step"]) for row in run.metrics] == run.metrics
        assert glance.row_of(650) is glance.row_of(800) is None


@pytest.mark.slow
@pytest.mark.usefixtures("study")
def test_the_report_works_in_a_browser_without_a_network(book):
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    attack = "</script><script>window.hacked = 1</script><img src=x onerror='window.hacked = 1'>"
    write_group("d", A, f"--data.default-prompt={attack}", f"--notes={attack}")
    book("report", "-o", "report.html", "--title", attack)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"]) as browser,
    ):
        page, trouble = browser.new_page(offline=True, viewport={"width": 390, "height": 800}), []
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or trouble.append(request.url))
        page.goto(Path("report.html").absolute().as_uri())
        assert (page.inner_text("h1"), page.locator(".notes").first.text_content()) == (attack, attack)
        assert page.evaluate("document.documentElement.scrollWidth") <= 390

        chart = page.locator("#chart-0")
        chart.locator(".legendtoggle").first.click(position={"x": 10, "y": 5})
        page.wait_for_function("document.getElementById('chart-0').data[2].visible === 'legendonly'")
        box = chart.locator(".nsewdrag").bounding_box()
        page.mouse.move(box["x"] + 20, box["y"] + 20), page.mouse.down()
        page.mouse.move(box["x"] + 120, box["y"] + 90, steps=4), page.mouse.up()
        page.wait_for_function("document.getElementById('chart-0').layout.xaxis.range[1] < 2")
        assert (trouble, page.evaluate("window.hacked")) == ([], None)


def test_a_kinds_name_stands_for_its_own_fields_in_a_label_until_two_groups_share_it(book):
    def labels():
        return sorted(own["label"] for own in book.json("compare", "--metric=val_loss")["groups"])

    write_run("a", 1, entry="smollm_grpo")
    write_run("b", 1, "--algorithm.type=dapo", "--optimizer.b1=0.5", entry="smollm_grpo")
    assert labels() == [
        "smollm_grpo, algorithm.type=dapo, optimizer.b1=0.5",
        "smollm_grpo, algorithm.type=grpo, optimizer.b1=0.9",
    ]
    write_run("c", 1, "--algorithm.clip-high=0.3", entry="smollm_grpo")
    assert all("algorithm.clip_high=" in label for label in labels())
