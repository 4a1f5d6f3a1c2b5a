import json

import numpy as np
from click.testing import CliRunner

import athena
from athena.cli import main
from tests.support import generate_images

SHORT_TRAINING = "digits", "--images", 120, "--epochs", 1, "--transforms", "rotate90"


def run_command(*arguments, expected_status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == expected_status, result.output
    return result


def run_audit(*arguments):
    return json.loads(run_command("audit", *arguments, "--json").stdout)


def test_membership_command_writes_report_and_overwrites_nothing(zoo, tmp_path):
    options = "--members", "digits", "--non-members", "digits", "--shadows", 4, "--images", 60, "--out", tmp_path
    (tmp_path / "report.html").write_text("an earlier result")
    assert set(run_audit("membership", zoo.directory, *options)["figures"]) >= {"LiRA", "RMIA"}
    assert (tmp_path / "report.html").read_text() == "an earlier result"
    assert "Membership audit" in (tmp_path / "run-2" / "report.html").read_text()


def test_inversion_command_prints_both_attacks(zoo):
    output = run_command("audit", "inversion", zoo.directory, "--data", "digits", "--queries", 30).stdout
    assert "white-box" in output
    assert "black-box" in output


def test_extraction_command_takes_images_and_feature_rows(zoo, tmp_path):
    options = "--data", "digits", "--queries", 8, "--images", 60
    assert "labels only" in run_command("audit", "extraction", zoo.directory, *options).stdout
    (tmp_path / "victim.py").write_text("def model(rows):\n    return (rows[:, 0] > 0.5) * 1.0\n")
    np.save(tmp_path / "rows.npy", generate_images(50, 2).numpy())
    audit = run_audit("extraction", f"{tmp_path}/victim.py:model", "--data", tmp_path / "rows.npy", "--queries", 60)
    assert audit["figures"]["runs"][0]["uniform"] > 0.95


def test_exposure_command_trains_like_zoo(zoo):
    assert (
        "bits" in run_audit("exposure", "digits", "--like", zoo.directory, "--images", 100, "--epochs", 1)["headline"]
    )


def test_poisoning_command_reports_suspects_by_index_in_full_dataset():
    assert max(run_audit("poisoning", *SHORT_TRAINING, "--share", 0.1)["figures"]["suspects"]) > 120


def test_backdoor_command_reports_success_after_screening():
    assert "after screening" in run_audit("backdoor", *SHORT_TRAINING)["headline"]


def test_availability_command_measures_each_member(zoo):
    audit = run_audit("availability", zoo.directory, "--data", "digits", "--generations", 1, "--images", 30)
    assert list(audit["figures"]["seconds"])[:3] == [member.name for member in zoo.members]
    assert audit["figures"]["density"]["worst"] > audit["figures"]["density"]["typical"]


def test_train_command_drops_suspects_unless_partitioned(digits, tmp_path):
    np.savez(tmp_path / "data.npz", images=digits.images[:100], labels=digits.labels[:100])
    arguments = "train", tmp_path / "data.npz", "--out", tmp_path / "zoo", "--transforms", "rotate90", "--epochs", 1
    assert "certificate" in run_command(*arguments, "--drop-suspects", 0.1, "--partitions", 3, expected_status=1).output
    run_command(*arguments, "--drop-suspects", 0.1)
    assert athena.load_zoo(tmp_path / "zoo").manifest.data.images == 90
