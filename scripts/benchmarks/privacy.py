"""The figures of docs/privacy.md, and those of docs/audits.md on model extraction and membership inference."""

import time
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch
from sklearn import linear_model, neural_network, preprocessing

import athena
from athena import audits
from athena.audits.membership_inference.roc import compute_roc_summary
from athena.audits.retraining import compute_accuracy
from tests.audits.german_credit import build_german_credit_tree

ADULT_NUMERIC_COLUMNS = [0, 2, 4, 10, 11, 12]
ADULT_CATEGORICAL_COLUMNS = [1, 3, 5, 6, 7, 9, 13, 14]
ADULT_RACE_COLUMN = 8


@click.group(help=__doc__)
def main():
    pass


def print_audit(audit):
    print(audit)
    for table in audit.tables:
        print(*(" | ".join(row) for row in (table.header, *table.rows)), table.note, sep="\n")


@main.command("extraction")
@click.argument("adult", type=Path)
def measure_extraction(adult):
    """Extract models of the race column of ADULT, the gzipped UCI file, and a German Credit decision tree."""
    table = np.char.strip(np.loadtxt(adult, dtype=str, delimiter=",", skiprows=1))
    rows = table[:6000]
    encoder = preprocessing.OneHotEncoder(sparse_output=False).fit(table[:, ADULT_CATEGORICAL_COLUMNS])
    columns = [rows[:, ADULT_NUMERIC_COLUMNS].astype(float), encoder.transform(rows[:, ADULT_CATEGORICAL_COLUMNS])]
    samples = preprocessing.minmax_scale(np.hstack(columns), (-1, 1))
    race = rows[:, ADULT_RACE_COLUMN]
    feature_count = samples.shape[1]
    uniform_samples = np.random.default_rng(0).uniform(-1, 1, (10_000, feature_count))
    logistic = linear_model.LogisticRegression(max_iter=1000)
    network = neural_network.MLPClassifier((20,), "tanh", random_state=0, max_iter=100)
    for name, model, labels, extract_model in (
        ("binary", logistic, race == "White", audits.extract_linear),
        ("softmax", logistic, race, audits.extract_linear),
        ("MLP", network, race, partial(audits.extract_mlp, hidden=20, queries=11_125)),
    ):
        model.fit(samples, labels)
        start_time = time.process_time()
        extracted = extract_model(model, feature_count)
        seconds = time.process_time() - start_time
        agreements = [f"{(extracted.predict(x) == model.predict(x)).mean():.2%}" for x in (samples, uniform_samples)]
        print(name, feature_count, "features", extracted.queries, "queries", *agreements, f"{seconds:.0f} s")
    model, features, samples = build_german_credit_tree()
    extracted = audits.extract_tree(model, features, precision=1)
    agreement = np.isclose(extracted.predict_proba(samples)[:, 1], model(samples)).mean()
    print("tree", extracted.queries, "queries", f"{agreement:.2%}")


@main.command("membership")
@click.argument("source")
def measure_membership_inference(source):
    """Attack an MLP that is overfitted to 5,000 images of SOURCE, and a control that saw none of them."""
    from art.attacks.inference.membership_inference import MembershipInferenceBlackBox
    from art.estimators.classification import PyTorchClassifier

    data = athena.load_data(source).sample(20_000)
    data = data[torch.randperm(len(data), generator=torch.Generator().manual_seed(0))]
    members = data[:5000]
    non_members = data[5000:15_000]
    training = {"network": "mlp", "optimizer": "adamw", "epochs": 20, "batch_size": 250, "learning_rate": 0.001}
    model = athena.train_zoo(members, transforms="clean", validation=0, **training).ensemble()
    control = athena.train_zoo(data[15_000:], transforms="clean", validation=0, **training).ensemble()
    print("accuracy", *(compute_accuracy(model, split.pixels, split.labels) for split in (members, non_members)))
    print_audit(audits.membership(model, members, non_members, **training))
    print_audit(audits.membership(control, members, non_members, shadows=6, **training))
    # ART's attack models are trained on 2,500 true members and non-members, which Athena's attacks never receive.
    art_model = PyTorchClassifier(model, torch.nn.CrossEntropyLoss(), data.shape, len(data.classes))
    known_arrays = [array.numpy() for s in (members[:2500], non_members[:2500]) for array in (s.images, s.labels)]
    queries = members[2500:].concatenate(non_members[2500:])
    for model_type, input_type in (("rf", "prediction"), ("gb", "loss")):
        attack = MembershipInferenceBlackBox(art_model, input_type=input_type, attack_model_type=model_type)
        attack.fit(*known_arrays)
        scores = attack.infer(queries.images.numpy(), queries.labels.numpy(), probabilities=True).flatten()
        summary = compute_roc_summary(np.arange(len(queries)) < 2500, scores)
        print("ART", model_type, input_type, {rate: tpr.value for rate, tpr in summary.tpr.items()}, summary.auc)


@main.command("dp-sgd")
@click.argument("source")
@click.option("--transform", default="clean")
@click.option("--shadows", default=0, help="Also run membership inference, with this many private shadow models.")
def measure_dp_sgd(source, transform, shadows):
    """Train on SOURCE with the private defaults at epsilon 3."""
    train = athena.load_data(source)
    test = athena.load_data(source, "test")
    start_time = time.process_time()
    zoo = athena.train_zoo(train, privacy=3, transforms=transform, workers=1)
    seconds = time.process_time() - start_time
    print(f"{compute_accuracy(zoo.ensemble(), test.pixels, test.labels):.2%} in {seconds:.0f} CPU seconds")
    if shadows:
        print_audit(audits.membership(zoo.ensemble(), train.sample(10_000), test, shadows=shadows, like=zoo))


@main.command("pate")
@click.argument("mnist")
@click.option("--epsilon", default=3.0)
def measure_pate(mnist, epsilon):
    """Train 250 teachers. As in the papers, 9,000 test images are public and the last 1,000 test the student."""
    test = athena.load_data(mnist, "test")
    start_time = time.process_time()
    student = athena.train_pate(mnist, test[:9000], epsilon=epsilon, transform="deskew", workers=1)
    seconds = time.process_time() - start_time
    accuracy = compute_accuracy(student.zoo.ensemble(), test.pixels[9000:], test.labels[9000:])
    print(f"{accuracy:.1%} from {student.answers} answers in {seconds:.0f} CPU seconds.")
    print(f"Epsilon {student.epsilon}, data-dependent {student.data_dependent_epsilon:.2f}")


if __name__ == "__main__":
    main()
