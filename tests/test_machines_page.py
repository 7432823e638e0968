"""The page that compares machines' benchmarks."""

import json
import math

import pytest

pytest.importorskip("asv")

from asv_benchmarks import machines

SPEED = "targets.Speed.track_ratio"


def store(folder, machine, ratios, commit="a" * 40, started=1):
    """As asv does."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "machine.json").write_text("{}")
    cases = [["'agf'"], ["'torch'", "'numpy'"], ["'forward'"]]
    run = {
        "version": 2,
        "commit_hash": commit,
        "env_name": "existing",
        "date": 0,
        "params": {"machine": machine, "cpu": "<i>chip", "num_cpu": "2"},
        "python": "3",
        "requirements": {},
        "result_columns": ["result", "params", "version", "started_at"],
        "results": {
            SPEED: [ratios, cases, "v", started],
            "training.Step.time_step": [[7.0], [], "v", started],
        },
    }
    (folder / f"{commit}.json").write_text(json.dumps(run))


def page(tmp_path, *folders):
    machines.main([*map(str, folders), "--out", str(tmp_path / "page.html")])
    return (tmp_path / "page.html").read_text(encoding="utf-8")


def test_it_shows_each_machines_latest_ratios_and_names_as_text(tmp_path):
    store(tmp_path / "one", "<script>", [0.5, math.nan])
    store(tmp_path / "two", "b", [9.0, 0.75], "c" * 40, started=1)
    store(tmp_path / "two", "b", [1.25, None], "b" * 40, started=2)
    text = page(tmp_path, tmp_path)
    assert "&lt;script&gt;" in text
    assert not any(x in text for x in ("<script>", "<i>", "9.00", "time_step"))
    assert '"ratio lowest">0.50</td><td class="ratio">1.25</td><td class="ratio">2.50' in text
    assert 'n/a</td><td class="ratio">0.75' in text
    assert "u·(kᵀ·v)" in text
    assert "The commits differ" in text


def test_machines_of_one_name_are_told_apart(tmp_path):
    for folder in ("here", "there"):
        store(tmp_path / folder / "localhost", "localhost", [1.0, 1.0])
    text = page(tmp_path, tmp_path / "here", tmp_path / "there" / "localhost")
    assert f"localhost ({tmp_path / 'there' / 'localhost'})" in text
    assert "The commits differ" not in text


def test_it_says_what_is_missing(tmp_path, capsys):
    store(tmp_path / "one", "a", [1.0, 1.0])
    for folder, cause in (("one", "'a' alone"), ("none", "holds no machine's results")):
        with pytest.raises(SystemExit):
            page(tmp_path, tmp_path / folder)
        assert cause in capsys.readouterr().err
