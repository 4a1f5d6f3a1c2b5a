import time

import athena
from athena import audits
from athena.attacks.attacked_model import AttackedModel
from athena.audits.sponge_examples.search import find_split_vote_images
from tests.support import FunctionModule, build_linear_classifier, generate_images


def test_gradient_search_splits_unanimous_votes(zoo, digits):
    ensemble = zoo.ensemble()
    images = digits.images[:12]
    split_images = find_split_vote_images(AttackedModel(ensemble, images), images)
    assert ensemble.predict_with_agreement(images)[1].mean() > 0.9
    assert ensemble.predict_with_agreement(split_images)[1].mean() < 0.75


def test_availability_finds_slow_input_of_guarded_single_model():
    def sleep_on_white_images(network, images):
        time.sleep(0.02 * (len(images) == 1 and images.mean().item() > 0.99))
        return network(images)

    model = athena.Guarded(FunctionModule(sleep_on_white_images, build_linear_classifier()), query_budget=1)
    data = athena.Data(generate_images(12, 1, 6, 6), [0] * 12)
    figures = audits.availability(model, data, generations=1, progress=False).figures
    assert figures["seconds"]["ensemble, full pass"]["worst"] >= 0.02
    assert set(figures["timing_auc"].values()) == {None}
