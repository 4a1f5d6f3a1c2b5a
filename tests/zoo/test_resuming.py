import shutil
import subprocess
import sys
import time

import pytest
from torch import nn

import athena
from athena import AthenaError
from athena.zoo import storage
from tests.zoo.support import (
    SMALL_DIGITS,
    flatten_weights,
    kill_after_writes,
    run_train_command,
    snapshot_weight_files,
    train_tiny_zoo,
)


def get_member_names(zoo):
    return [member.name for member in zoo.members]


def test_adding_and_repairing_members_leaves_other_files_untouched(tmp_path):
    train_tiny_zoo(tmp_path, strategy="top2")
    original_files = snapshot_weight_files(tmp_path)
    original_content = (tmp_path / "rotate90.safetensors").read_bytes()
    extended_zoo = train_tiny_zoo(tmp_path, transforms=[{"name": "filter_gaussian", "sigma": 2}])
    assert len(extended_zoo.members) == 3
    assert extended_zoo.ensemble().strategy == "top2"
    assert original_files.items() < snapshot_weight_files(tmp_path).items()
    (tmp_path / "rotate90.safetensors").write_bytes(original_content[:-1] + b"?")
    with pytest.raises(AthenaError, match=r"rotate90\.safetensors is damaged"):
        athena.load_zoo(tmp_path)
    (tmp_path / "rotate90.safetensors").unlink()
    with pytest.raises(AthenaError, match=r"rotate90\.safetensors is missing"):
        athena.load_zoo(tmp_path)
    train_tiny_zoo(tmp_path)
    changed_files = original_files.items() - snapshot_weight_files(tmp_path).items()
    assert [name for name, _ in changed_files] == ["rotate90.safetensors"]
    assert (tmp_path / "rotate90.safetensors").read_bytes() == original_content


def test_zoo_resumes_with_its_own_members_when_no_transformations_are_given(tmp_path):
    options = {"network": "mlp", "transforms": ["augment_feature_std_norm", {"name": "bit_depth", "bits": 2}]}
    with kill_after_writes(3):
        train_tiny_zoo(tmp_path, **options)
    resumed_zoo = train_tiny_zoo(tmp_path, network="mlp", transforms=None)
    assert get_member_names(resumed_zoo) == ["augment_feature_std_norm", "bit_depth(bits=2)"]
    assert flatten_weights(resumed_zoo.members[0]).equal(flatten_weights(train_tiny_zoo(**options).members[0]))


def test_other_data_or_settings_never_overwrite_a_zoo(tmp_path):
    train_tiny_zoo(tmp_path)
    original_files = snapshot_weight_files(tmp_path)
    original_manifest = (tmp_path / "manifest.json").read_bytes()
    for change, message in [
        ({"data": SMALL_DIGITS[:150]}, "data was different"),
        ({"epochs": 2}, "epochs was 1, not 2"),
        ({"seed": 5}, "seed"),
        ({"optimizer": "adamw"}, "optimizer was muon"),
        ({"network": lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 10))}, "network"),
        ({"transforms": [{"name": "rotate180", "label": "rotate90"}]}, "different transformation"),
    ]:
        with pytest.raises(AthenaError, match=message):
            train_tiny_zoo(tmp_path, **change)
    with storage.lock_directory(tmp_path), pytest.raises(AthenaError, match="Another run"):
        train_tiny_zoo(tmp_path)
    assert (tmp_path / "manifest.json").read_bytes() == original_manifest
    (tmp_path / "manifest.json").unlink()
    with pytest.raises(AthenaError, match="holds weights"):
        train_tiny_zoo(tmp_path)
    assert snapshot_weight_files(tmp_path) == original_files


def test_killed_process_is_resumed_by_the_same_command(tmp_path):
    transforms = "rotate90,rotate180,flip_both"
    arguments = ["digits", "--epochs", "2", "--transforms", transforms, "--device", "cpu", "--out", tmp_path]
    process = subprocess.Popen([sys.executable, "-m", "athena", "train", *arguments], stderr=subprocess.DEVNULL)
    while process.poll() is None and not (tmp_path / "rotate90.safetensors").exists():
        time.sleep(0.005)
    process.kill()
    process.wait()
    finished_file = snapshot_weight_files(tmp_path)["undefended.safetensors"]
    with pytest.raises(AthenaError, match=r"still lacks .*flip_both"):
        athena.load_zoo(tmp_path)
    run_train_command(*arguments)
    assert snapshot_weight_files(tmp_path)["undefended.safetensors"] == finished_file
    expected_member = train_tiny_zoo(data="digits", transforms=["flip_both"], epochs=2).members[0]
    assert flatten_weights(athena.load_zoo(tmp_path, device="cpu").members[2]).equal(flatten_weights(expected_member))


def test_finished_zoo_stays_valid_after_a_kill_at_any_write_that_extends_it(tmp_path, monkeypatch):
    monkeypatch.setattr("athena.zoo.recipe._MIN_STEP_COUNT", 1)
    options = {"network": "mlp", "detector": {"kind": "trained", "false_alarms": 0.2}}
    original_zoo = train_tiny_zoo(tmp_path / "original", transforms=["clean"], **options)
    expected_scores = original_zoo.detectors[0].network(SMALL_DIGITS.images)
    options["transforms"] = ["rotate90", "rotate180"]
    for write_count in range(8):
        directory = shutil.copytree(original_zoo.directory, tmp_path / str(write_count))
        with kill_after_writes(write_count) as file_names:
            train_tiny_zoo(directory, **options)
        interrupted_zoo = athena.load_zoo(directory, device="cpu")
        assert get_member_names(interrupted_zoo) == ["clean"]
        assert interrupted_zoo.detectors[0].network(SMALL_DIGITS.images).equal(expected_scores)
    assert file_names[-1].startswith("detector")  # only the final manifest was still to be written
    saved_member = snapshot_weight_files(directory)["rotate90.safetensors"]
    train_tiny_zoo(directory, **options)
    assert get_member_names(athena.load_zoo(directory)) == ["clean", "rotate90", "rotate180"]
    assert snapshot_weight_files(directory)["rotate90.safetensors"] == saved_member
    assert len(list(directory.glob("detector*"))) == len(list(directory.glob("manifest*"))) == 1


def test_run_that_saved_no_network_does_not_reserve_its_directory(tmp_path):
    with pytest.raises(AthenaError, match="diverged"):
        train_tiny_zoo(tmp_path, learning_rate=1e30)
    assert len(train_tiny_zoo(tmp_path).members) == 2
