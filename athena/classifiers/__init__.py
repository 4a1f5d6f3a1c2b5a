"""The `Classifier` protocol, and external models behind it."""

from athena.classifiers.protocol import Classifier
from athena.classifiers.single_model import SingleModelClassifier, as_classifier

__all__ = ["Classifier", "SingleModelClassifier", "as_classifier"]
