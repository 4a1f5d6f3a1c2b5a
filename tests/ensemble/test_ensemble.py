import pickle
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from athena import AthenaError, Ensemble, Member
from athena.ensemble import as_ensemble
from athena.ensemble.detectors import DisagreementDetector, TrainedDetector
from athena.strategies import STRATEGIES
from tests.ensemble.support import compute_loop_logits
from tests.simulated_device import DEVICE, simulate_device
from tests.support import DEVICES, FunctionModule, build_constant_model, build_linear_classifier, generate_images

IMAGES = generate_images(30, 1, 6, 6)


def build_linear_members(transform="clean", member_count=4):
    return [Member(transform, build_linear_classifier(5, seed=seed)) for seed in range(member_count)]


class ShiftedPredict(Ensemble):
    def predict(self, images):
        return (super().predict(images) + 1) % 5


class ShiftedForward(Ensemble):
    def forward(self, images):
        return super().forward(images).roll(1, 1)


class ShiftedMemberLogits(Ensemble):
    def compute_member_logits(self, images):
        return super().compute_member_logits(images).roll(1, 2)


class ShiftedScores(Ensemble):
    def predict(self, images):
        return (self.predict_with_scores(images)[0] + 1) % 5


def test_members_apply_their_transformation_in_forward_and_backward_pass():
    network = build_linear_classifier(3)
    images = IMAGES.clone().requires_grad_()
    logits = Ensemble([Member("rotate90", network), Member(lambda x: 1 - x, network)]).member_logits(images)
    expected = torch.stack([network(images.rot90(1, (2, 3))), network(1 - images)])
    assert torch.allclose(logits, expected, atol=1e-5)
    gradients = [torch.autograd.grad(output[..., 0].sum(), images)[0] for output in (logits, expected)]
    assert torch.allclose(*gradients, atol=1e-5)


@pytest.mark.parametrize("strategy", [name for name in STRATEGIES if name != "random"])
def test_scores_are_finite_agree_with_predict_and_have_a_gradient(strategy):
    defense = Ensemble(build_linear_members("bit_depth"), strategy)
    images = IMAGES.clone().requires_grad_()
    scores = defense(images)
    assert scores.isfinite().all()
    assert scores.argmax(1).equal(defense.predict(IMAGES))
    nn.functional.cross_entropy(scores, scores.argmax(1)).backward()
    assert images.grad.flatten(1).any(1).all()
    assert defense(IMAGES[:0]).shape == (0, 5)


def test_predict_with_details_reports_the_fraction_that_agrees():
    members = [Member("clean", build_constant_model(*logits)) for logits in [(2, -1), (3, -1), (-1, 9)]]
    prediction = Ensemble(members, weights=[2, 1, 1]).predict_with_details(IMAGES[:1])
    assert prediction.labels.tolist() == prediction.scores.argmax(1).tolist() == [0]
    assert prediction.agreement.tolist() == [0.75]


@pytest.mark.parametrize(
    "format_output",
    [
        lambda logits: logits.softmax(1),
        lambda logits: (logits, None),
        lambda logits: {"logits": logits, "aux": 0},
        lambda logits: SimpleNamespace(logits=logits),
    ],
)
def test_common_output_formats_are_read_as_logits(format_output):
    network = FunctionModule(lambda inner, images: format_output(inner(images)), build_linear_classifier(3))
    assert torch.allclose(
        Ensemble([Member("clean", network)])(IMAGES), build_linear_classifier(3)(IMAGES).log_softmax(1), atol=1e-4
    )


def test_network_in_training_mode_runs_in_evaluation_mode_and_is_restored():
    network = nn.Sequential(build_linear_classifier(4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Dropout().eval())
    defense = Ensemble([Member("clean", network)])
    assert torch.allclose(defense.member_logits(IMAGES)[0], deepcopy(network).eval()(IMAGES))
    assert [layer.training for layer in network] == [True, True, True, False]
    assert network[1].num_batches_tracked == 0


@pytest.mark.parametrize("device", DEVICES)
def test_ensemble_is_a_standard_module_that_predicts_in_float32(zoo, digits, device):
    defense = deepcopy(zoo.ensemble()).to(device)
    defense.load_state_dict(zoo.ensemble().state_dict())
    with torch.autocast(device, torch.bfloat16):
        logits = defense.member_logits(digits.images)
    assert torch.allclose(logits, compute_loop_logits(zoo.members, digits.images), atol=1e-3)
    assert defense.predict(digits.pixels[0, 0].numpy()) == defense.predict(digits.images)[0]


@pytest.mark.parametrize("strategy", [*STRATEGIES, "minimax"])
def test_attack_step_on_accelerator_has_no_synchronization_or_float64(strategy):
    defense = Ensemble(build_linear_members("rotate90"), strategy, detectors=[DisagreementDetector(0.6)])
    with simulate_device() as device:
        device_defense = deepcopy(defense).to(DEVICE)
        labels = device_defense.variant(detectors=()).predict(IMAGES)
        images = IMAGES.to(DEVICE).requires_grad_()
        device_defense.compute_member_logits(images)
        with device.count_synchronizations() as synchronizations:
            logits = device_defense.compute_member_logits(images)
            scores = device_defense.get_strategy().compute_scores(logits, device_defense.weights)
            device_defense.apply_detectors(scores.argmax(1), images, logits)
            scores[:, 0].sum().backward()
    assert synchronizations == []
    assert defense.is_randomized or labels.equal(defense.variant(detectors=()).predict(IMAGES))


@pytest.mark.parametrize("subclass", [ShiftedPredict, ShiftedForward, ShiftedMemberLogits, ShiftedScores])
def test_every_prediction_method_follows_a_subclass_override(subclass):
    members = build_linear_members()
    expected = (Ensemble(members).predict(IMAGES) + 1) % 5
    defense = subclass(members)
    assert defense.predict(IMAGES).equal(expected)
    assert as_ensemble(defense).predict(IMAGES).equal(expected)
    assert defense.variant(detectors=()).predict(IMAGES).equal(expected)
    prediction = defense.predict_with_details(IMAGES)
    assert prediction.labels.equal(expected)
    assert prediction.scores.argmax(1).equal(expected)


def test_variant_of_subclass_leaves_the_original_unchanged():
    defense = ShiftedPredict(build_linear_members())
    assert len(defense.variant(members=[0], strategy="top2").members) == 1
    assert (len(defense.members), len(defense.weights), defense.strategy) == (4, 4, "majority")


def test_variant_never_drops_a_detector_silently():
    defense = Ensemble(build_linear_members(), detectors=[DisagreementDetector(0.3)])
    for options in ({"strategy": "top2"}, {"weights": [2, 2, 2, 2]}, {"members": [3, 2, 1, 0]}):
        assert list(defense.variant(**options).detectors) == list(defense.detectors)
    for options in ({"weights": [2, 1, 1, 1]}, {"members": [0, 1]}):
        with pytest.raises(AthenaError, match=r"detectors=\(\)"):
            defense.variant(**options)
        assert not defense.variant(**options, detectors=()).detectors
    assert defense.variant(detectors=[TrainedDetector(build_linear_classifier())]).variant(members=[0]).detectors


def test_variant_keeps_or_replaces_provenance():
    defense = Ensemble(build_linear_members(), provenance="first", is_private=True)
    assert defense.variant(members=[0]).provenance == "first"
    assert defense.variant(provenance="second").provenance == "second"
    assert defense.variant(members=[0]).is_private


def test_ensemble_can_be_pickled():
    defense = Ensemble(build_linear_members(), "mean_probability")
    assert pickle.loads(pickle.dumps(defense)).variant().predict(IMAGES).equal(defense.predict(IMAGES))


def test_invalid_input_raises_an_error_that_names_the_cause(zoo):
    unequal_members = [
        Member("clean", build_linear_classifier(2)),
        Member("clean", build_linear_classifier(2)),
        Member("rotate90", build_linear_classifier(3)),
    ]
    for call, cause in [
        (lambda: Ensemble([]), "one or more"),
        (lambda: zoo.ensemble().predict(IMAGES), r"\(1, 8, 8\)"),
        (lambda: Ensemble(unequal_members)(IMAGES), "rotate90 has 3"),
        (
            lambda: Ensemble([Member("clean", build_linear_classifier(seed=1)), *unequal_members[1:]]).predict(IMAGES),
            "rotate90 has 3",
        ),
        (lambda: Ensemble([Member("clean", build_linear_classifier())])(IMAGES[..., :5]), "failed on images of shape"),
        (lambda: Ensemble([Member("clean", build_constant_model(torch.nan, 0))])(IMAGES), "NaN"),
    ]:
        with pytest.raises(AthenaError, match=cause):
            call()


def test_large_batch_holds_no_activations_and_still_gives_parameter_gradients(zoo, digits, monkeypatch):
    defense = Ensemble([Member("noise_gaussian", zoo.undefended), zoo.members[0]], "mean_logit")
    parameters = list(zoo.undefended[-1].parameters())
    saved_tensors = []
    monkeypatch.setattr("athena.ensemble.ensemble._MAX_GRAPH_VALUES", 64 * 2 * 50)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved_tensors.append(saved) or saved, lambda x: x):
        logits = defense.member_logits(digits.pixels)
    assert all(isinstance(saved, torch.nn.Parameter) for saved in saved_tensors)
    # The logits are linear in the last layer, so this identity holds only if the backward pass redraws the same noise.
    gradients = torch.autograd.grad(logits[0].square().sum() / 2, parameters)
    total = sum((gradient * parameter).sum() for gradient, parameter in zip(gradients, parameters, strict=True))
    assert total.item() == pytest.approx(logits[0].square().sum().item(), rel=1e-5)
