"""The estimators that grow trees."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import xgboost
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier

from fraudstream_retrainer.training import xgb
from fraudstream_retrainer.training.baselines.estimator import FittedEstimator, PreparedData
from fraudstream_schemas.columns import Array
from fraudstream_scorer.inference.ensembles import Boosted, Forest, smoothed_logit
from fraudstream_scorer.inference.serialization import deserialize
from fraudstream_scorer.inference.trees import LEAF, Trees


def extreme_boosting(data: PreparedData, trees: int, rate: float, depth: int) -> FittedEstimator:
    names = [f"x{place}" for place in range(data.x.shape[1])]
    parameters = xgb.FIXED | {"learning_rate": rate, "max_depth": depth}
    rows = xgboost.QuantileDMatrix(data.x, data.y, weight=data.weight, feature_names=names, max_bin=xgb.BINS, nthread=1)
    booster = xgboost.train(parameters, rows, trees)
    return FittedEstimator(
        deserialize(bytes(booster.save_raw("json")))[0], lambda matrix: xgb.margins_of(booster, matrix)
    )


def gradient_boosting(data: PreparedData, trees: int, rate: float, depth: int) -> FittedEstimator:
    """By histograms, since exact splits take a hundred times as long. With no penalty, rare frauds make it diverge."""
    model = HistGradientBoostingClassifier(
        learning_rate=rate,
        max_iter=trees,
        max_depth=depth,
        max_leaf_nodes=None,
        l2_regularization=xgb.FIXED["reg_lambda"],
        max_bins=xgb.BINS,
        early_stopping=False,
        random_state=0,
    ).fit(data.x, data.y, sample_weight=data.weight)
    # scikit-learn has no public view of these trees. The check rows would show a change in this one.
    grown = (predictor.nodes for (predictor,) in model._predictors)
    fields = ("left", "right", "feature_idx", "num_threshold", "value", "count")
    roots, left, feature, value, cover = _flat(_Tree(each["is_leaf"] > 0, *(each[f] for f in fields)) for each in grown)
    flat = Trees(roots, left, feature, value, np.zeros(len(left), np.uint8), cover, model._baseline_prediction.item())
    return FittedEstimator(Boosted(flat, data.x.shape[1]), lambda matrix: model.decision_function(matrix.T))


def forest(data: PreparedData, trees: int, depth: int | None, split: int) -> FittedEstimator:
    model = RandomForestClassifier(trees, max_depth=depth, min_samples_split=split, random_state=0, n_jobs=-1)
    model.fit(data.x, data.y, sample_weight=data.weight)
    # Threads would add the trees' votes in any order.
    model.set_params(n_jobs=1)
    part = Forest(*_flat(_grown(member.tree_, member.tree_.value[:, 0, 1]) for member in model.estimators_)[:4])
    return FittedEstimator(part, lambda matrix: smoothed_logit(model.predict_proba(matrix.T)[:, 1].copy()))


def cart(data: PreparedData, depth: int, leaf: int) -> FittedEstimator:
    """Each leaf gets one more row of the overall mix. Else the pure ones tie, and no threshold fits a budget."""
    model = DecisionTreeClassifier(criterion="entropy", max_depth=depth, min_samples_leaf=leaf, random_state=0)
    tree = model.fit(data.x, data.y, sample_weight=data.weight).tree_
    shares = (tree.value[:, 0, 1] * tree.n_node_samples + tree.value[0, 0, 1]) / (tree.n_node_samples + 1)
    return FittedEstimator(
        Forest(*_flat([_grown(tree, shares)])[:4]), lambda matrix: smoothed_logit(shares[model.apply(matrix.T)])
    )


class _Tree(NamedTuple):
    """As scikit-learn has it: a row goes left if it is at or below the threshold."""

    is_leaf: Array
    left: Array
    right: Array
    feature: Array
    threshold: Array
    value: Array
    cover: Array


def _grown(tree: Any, shares: Array) -> _Tree:
    children = tree.children_left, tree.children_right
    return _Tree(tree.children_left == LEAF, *children, tree.feature, tree.threshold, shares, tree.n_node_samples)


def _flat(trees: Iterable[_Tree]) -> tuple[Array, ...]:
    """The roots, left children, features, values and covers, level by level so that siblings are neighbours."""
    roots, columns = [0], []
    for tree in trees:
        levels = [np.zeros(1, np.int64)]
        while len(splits := levels[-1][~tree.is_leaf[levels[-1]]]):
            levels.append(np.column_stack([tree.left[splits], tree.right[splits]]).ravel())
        tree = _Tree(*(array[np.concatenate(levels)] for array in tree))
        left = np.where(tree.is_leaf, LEAF, roots[-1] + 2 * np.cumsum(~tree.is_leaf) - 1)
        # The least float32 that goes right.
        rounded = tree.threshold.astype(np.float32)
        threshold = np.where(rounded > tree.threshold, rounded, np.nextafter(rounded, np.float32("inf")))
        value = np.where(tree.is_leaf, tree.value, threshold)
        columns.append((left, np.where(tree.is_leaf, 0, tree.feature), value, tree.cover))
        roots.append(roots[-1] + len(left))
    dtypes = np.int32, np.int32, np.float32, np.float64
    joined = zip(zip(*columns, strict=True), dtypes, strict=True)
    return np.array(roots, np.int32), *(np.concatenate(column).astype(dtype) for column, dtype in joined)
