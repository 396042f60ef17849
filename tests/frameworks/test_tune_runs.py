import csv
import json
import shutil
from pathlib import Path

import pytest

import ckptconv
from tests.support import cases
from tests.support.cases import case
from tests.support.editors import RESAVED

PBT, METRIC = "tune-pbt-2.10", "episode_reward_mean"
RUNS = cases.names(lambda case: case.choice and "ray" in case.spec["producer"])


def assert_finds_tunes_best(source, name):
    for best in case(name).spec["best"]:
        report = ckptconv.inspect(source, best=best["metric"], mode=best["mode"])
        got = report.selected
        assert (got.checkpoint, got.training_iteration) == (
            best["checkpoint"],
            best["training_iteration"],
        )
        assert got.value == pytest.approx(best["value"])
        assert report.run.best_on_disk.checkpoint == got.checkpoint


def remove(folder, *patterns):
    for pattern in patterns:
        for path in Path(folder).rglob(pattern):
            path.unlink()


@pytest.mark.parametrize(
    "lost",
    [
        (),
        ("experiment_state*",),
        ("experiment_state*", "progress.csv"),
        ("result.json", "progress.csv"),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", RUNS)
def test_the_best_on_disk_is_tunes_own_whichever_records_are_left(copy_of, name, lost):
    remove(copy_of(name), *lost)
    assert_finds_tunes_best("input", name)


def as_a_spreadsheet(text):
    rows = csv.reader(text.splitlines())
    return "\r".join(
        ";".join('"' + cell.replace(".", ",") + '"' for cell in row) for row in rows
    ).encode()


def indented(text):
    return "\n".join(json.dumps(json.loads(line), indent=2) for line in text.splitlines()).encode()


WAYS = [(name, way) for name in ("result.json", "progress.csv") for way in RESAVED.values()]


@pytest.mark.parametrize(
    ("log", "resave"),
    [
        *WAYS,
        ("progress.csv", as_a_spreadsheet),
        ("result.json", indented),
        ("result.json", lambda text: (text + text[:500]).encode()),
    ],
)
def test_logs_saved_in_other_ways(copy_of, log, resave):
    remove(
        copy_of(PBT), "experiment_state*", "progress.csv" if log == "result.json" else "result.json"
    )
    for path in Path("input").rglob(log):
        path.write_bytes(resave(path.read_text()))
    found = ckptconv.inspect("input").run
    assert [t.curve for t in found.trials] == [
        t.curve for t in ckptconv.inspect(case(PBT).source).run.trials
    ]
    assert found.best_on_disk.value == pytest.approx(case(PBT).spec["best"][0]["value"])


HEADER = f"note,training_iteration,{METRIC},host\r\n"


def inspect_progress(text, encoding="utf-8"):
    """List a trial whose progress.csv has this text."""
    Path("trial").mkdir(exist_ok=True)
    Path("trial/progress.csv").write_bytes(text.encode(encoding))
    return ckptconv.inspect("trial")


def curve_in(report):
    return report.run.trials[0].curve


@pytest.mark.parametrize("line_break", ["\n", "\r\n", "\r"], ids=repr)
def test_a_quoted_line_break_neither_invents_a_result_nor_loses_one(line_break):
    cell = f'"[0.1 0.2{line_break}0,7,99,0.3]"'
    report = inspect_progress(f"{HEADER}{cell},1,-5,a\r\nb,2,-4,{cell}\r\n")
    assert curve_in(report) == [(1, -5), (2, -4)]
    assert report.run.best_ever.value == -4 and not report.warnings


@pytest.mark.parametrize(
    ("header", "whole", "growing"),
    [
        (HEADER, "a,1,-50,b\r\n", '"é\n0,7,99,0",2,-40'),
        (f"note,training_iteration,{METRIC}\r\n", "a,1,-50\r\n", '"é\n0,7,99",2,-40'),
        (f"note,{METRIC},training_iteration\r\n", "a,-50,1\r\n", "a,-40,20"),
    ],
    ids=["middle columns", "the metric last", "the iteration last"],
)
def test_a_half_written_last_row_is_ignored_wherever_it_ends(header, whole, growing):
    for length in range(len(growing) + 1):
        report = inspect_progress(header + whole + growing[:length])
        assert curve_in(report) == [(1, -50)] and not report.warnings, growing[:length]


def test_a_column_name_may_hold_the_delimiter():
    report = inspect_progress(f'"a,b",training_iteration,{METRIC},host\n7,1,-5,8\n')
    assert curve_in(report) == [(1, -5)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "latin-1"])
def test_progress_in_other_encodings(encoding):
    text = f"training_iteration,{METRIC},hôte\n1,-5,café\n"
    assert curve_in(inspect_progress(text, encoding)) == [(1, -5)]


def test_a_cell_too_long_for_the_csv_module_falls_back_on_result_json():
    Path("trial").mkdir()
    Path("trial/result.json").write_text(json.dumps({"training_iteration": 1, METRIC: -5}))
    cell = "0,7,99,0\n" * csv.field_size_limit()
    report = inspect_progress(f'{HEADER}a,1,-5,"{cell}"\r\n')
    assert curve_in(report) == [(1, -5)]
    assert "cannot be read as CSV" in report.warnings[0]


def test_the_listing_explains_the_run(cli):
    report = cli("inspect", case(PBT).source, "--json").json
    run, (died, second, third) = report["run"], report["run"]["trials"]
    assert report["models"] == {} and report["selected"] is None
    assert died["status"] == "ERROR" and "num_to_keep" in died["failure"]
    assert second["exploits"] == []  # Tune logs the receiver first, and then the donor
    assert third["exploits"] == [{"training_iteration": 5, "donor": "dc709_00001"}]
    assert (
        run["best_ever"]["value"] > run["best_on_disk"]["value"]
        and run["best_ever"]["checkpoint"] is None
    )
    assert "which has no checkpoint" in cli("inspect", case(PBT).source).out


def test_a_trial_is_never_chosen_for_the_user(cli):
    source = case(PBT).source
    assert "--trial" in cli("convert", source, "a.pt", exits=2).err
    assert "--trial" in cli("convert", source, "a.pt", "--iteration", 8, exits=2).err
    assert "4, 6, 8" in cli("convert", source, "a.pt", "--iteration", 5, exits=2).err
    assert "--mode" in cli("convert", source, "a.pt", "--best", "timesteps_total", exits=2).err
    assert (
        f"nearest are {METRIC}"
        in cli(
            "convert", source, "a.pt", "--best", "episode_rewrd_mean", "--mode", "max", exits=2
        ).err
    )
    said = cli("convert", source, "a.pt", "--trial", "00000", exits=5).err
    assert "has no checkpoint on disk" in said
    chosen = cli(
        "extract-policy", source, "policy", "--trial", "00002", "--iteration", 4, "--json"
    ).json["selected"]
    assert chosen["checkpoint"].endswith("checkpoint_000002")
    assert (
        json.loads(Path("policy/policy.json").read_text())["source"]["checkpoint"]
        == chosen["checkpoint"]
    )


def test_nan_never_wins(copy_of):
    remove(copy_of(PBT), "experiment_state*", "progress.csv")
    best = case(PBT).spec["best"][0]
    log = Path("input", best["checkpoint"]).with_name("result.json")
    log.write_text(log.read_text().replace(repr(best["value"]), "NaN"))
    for mode in ("max", "min"):
        assert (
            ckptconv.inspect("input", best=METRIC, mode=mode).selected.checkpoint
            != best["checkpoint"]
        )


def test_a_crash_in_mid_save_falls_back_with_a_warning(cli, copy_of):
    trial = next(copy_of(PBT).glob("*00001*"))
    shutil.rmtree(trial / "checkpoint_000003" / "policies")
    report = cli("convert", trial, "a.pt", "--json").json
    assert (
        report["selected"]["checkpoint"] == "checkpoint_000002"
        and "unfinished" in report["warnings"][0]
    )
    assert [c.complete for c in ckptconv.inspect(trial).run.trials[0].checkpoints] == [True, False]
