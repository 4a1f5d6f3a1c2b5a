"""The decision tree on which Tramer et al. (2016) report their path-finding attack."""

import numpy as np
from sklearn import compose, preprocessing, tree

from tests.support import get_test_data_path


def build_german_credit_tree():
    """Return a tree of 26 leaves as a function to smoothed confidences, two of them equal; its features; the rows."""
    *cells, labels = np.loadtxt(get_test_data_path("tabular/german.csv"), dtype=str, delimiter=",").T
    is_categorical = [not column[0].isdecimal() for column in cells]
    columns = [
        (np.unique(column, return_inverse=True)[1] if categorical else column).astype(float)
        for column, categorical in zip(cells, is_categorical, strict=True)
    ]
    features = [
        sorted(set(column)) if categorical else (column.min(), column.max())
        for column, categorical in zip(columns, is_categorical, strict=True)
    ]
    rows = np.column_stack(columns)
    encoder = compose.make_column_transformer((preprocessing.OneHotEncoder(), is_categorical), remainder="passthrough")
    model = tree.DecisionTreeClassifier(max_leaf_nodes=26, random_state=0).fit(encoder.fit_transform(rows), labels)

    def predict_proba(query_rows):
        leaves = model.apply(encoder.transform(query_rows))
        sample_counts = model.tree_.n_node_samples[leaves]
        return (model.tree_.value[leaves, 0, 1] * sample_counts + 0.5) / (sample_counts + 1)

    return predict_proba, features, rows
