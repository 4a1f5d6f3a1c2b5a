import pytest
import torch

import athena
from athena import AthenaError, Ensemble, Member, Threat
from athena.classifiers.matching import find_fitted_images
from athena.selection.member_diversity import compute_psi
from athena.selection.subsets import draw_test_mask
from tests.cli.test_commands import run_command, run_json_command
from tests.support import FunctionModule, build_constant_model, build_linear_classifier, build_linear_problem

THREAT = Threat("linf", 0.001)


def build_selection_problem():
    """Return an ensemble of two accurate members and five random ones, and labeled data."""
    model, images, labels = build_linear_problem(class_count=3, image_count=300)
    members = [Member("clean", build_linear_classifier(3, seed=seed), name=f"random {seed}") for seed in range(1, 6)]
    members[1:1] = [Member("clean", build_linear_classifier(3), name=f"accurate {index}") for index in range(2)]
    return Ensemble(members, "mean_probability", undefended=model), athena.Data(images, labels)


def test_psi_and_disagreement_match_a_manual_calculation():
    assert compute_psi(torch.tensor([[1, 1, 1, 0], [1, 1, 0, 1], [1, 0, 1, 1]]).bool()) == (3 - 1) / 4
    threshold_model = FunctionModule(lambda images: torch.cat([0.5 - images, images - 0.5], 1).flatten(1))
    defense = Ensemble(
        [
            Member("clean", network)
            for network in (build_constant_model(2, 0), build_constant_model(0, 2), threshold_model)
        ]
    )
    result = athena.diversity(defense, (torch.tensor([0.1, 0.2, 0.3, 0.9]).view(4, 1, 1, 1), [0, 0, 1, 1]))
    assert result.disagreement.tolist() == [[0, 1, 0.25], [1, 0, 0.75], [0.25, 0.75, 0]]
    assert result.psi == 0.5


def test_attacks_transfer_fully_to_a_copy_and_less_to_another_member(zoo, digits):
    members = [*zoo.members[:2], zoo.members[0]]
    transfer = athena.diversity(Ensemble(members), digits[:100], Threat("linf", 0.12)).transfer
    assert transfer[0, 0] == transfer[0, 2] == 1
    assert transfer[0, 1] < 0.7


def test_select_finds_the_accurate_members_and_records_its_images():
    defense, data = build_selection_problem()
    selection = athena.select(defense, data, THREAT, max_members=4, progress=False)
    assert all(member.name.startswith("accurate") for member in selection.defense.members)
    assert len(selection.frontier) == 4
    assert selection.chosen.clean.value == 1 > selection.whole.clean.value
    assert find_fitted_images(selection.defense, data).sum() == 200
    assert not find_fitted_images(defense, data).any()


def test_learn_weights_favors_the_accurate_members_and_records_its_images():
    defense, data = build_selection_problem()
    weighted = athena.learn_weights(defense, data, THREAT, progress=False)
    assert weighted.weights[1:3].sum() > 0.8
    assert (weighted.predict(data.images) == data.labels).float().mean() > 0.95
    assert find_fitted_images(weighted, data).all()


def test_duplicate_images_stay_on_one_side_of_the_split():
    _, data = build_selection_problem()
    is_test = draw_test_mask(data.concatenate(data), 200, seed=0)
    assert is_test[:300].equal(is_test[300:])
    assert is_test.sum() == 200


def test_max_latency_limits_the_members(monkeypatch):
    monkeypatch.setattr("athena.selection.subsets.measure_member_latency", lambda member, image: 1.0)
    assert len(athena.select(*build_selection_problem(), THREAT, max_latency=2.5, progress=False).frontier) == 2
    with pytest.raises(AthenaError, match=r"max_latency=0\.5"):
        athena.select(*build_selection_problem(), THREAT, max_latency=0.5, progress=False)


def test_select_keeps_a_detector_and_its_false_positive_rate(zoo, digits):
    guarded = athena.add_detector(zoo.ensemble(), digits[:120], kind="disagreement", false_alarms=0.1, progress=False)
    threshold = guarded.detectors[0].threshold
    selected = athena.select(guarded, digits[120:], Threat("linf", 0.1), max_members=2, progress=False).defense
    assert 0.02 < (selected.predict(digits.images) == -1).float().mean() < 0.2
    assert guarded.detectors[0].threshold == threshold != selected.detectors[0].threshold


def test_select_command_saves_a_smaller_zoo_and_can_be_repeated_after_an_interruption(
    zoo, tmp_path, digits, monkeypatch
):
    def interrupt(selection):
        raise KeyboardInterrupt

    arguments = "select", zoo.directory, "--data", "digits", "--eps", 0.1, "--max-members", 2, "--out", tmp_path
    with monkeypatch.context() as patch:
        patch.setattr("athena.report.charts.plot_frontier", interrupt)
        run_command(*arguments, exit_code=1)
    result = run_json_command(*arguments, "--weighted")
    subset_zoo = athena.load_zoo(tmp_path)
    defense = subset_zoo.ensemble()
    assert [member.name for member in defense.members] == result["chosen"]["members"]
    assert defense.weights.tolist() == pytest.approx(result["weights"])
    assert (defense.predict(digits.images) == digits.labels).float().mean() > 0.9
    training_data = athena.load_data("digits")
    assert 0 < len(subset_zoo.unseen(training_data)) < len(zoo.unseen(training_data)) / 2
    assert (tmp_path / "frontier.png").read_bytes().startswith(b"\x89PNG")
    assert "already holds" in run_command(*arguments, exit_code=1).output
    assert "zero-knowledge" in run_command(*arguments[:-2]).stdout
