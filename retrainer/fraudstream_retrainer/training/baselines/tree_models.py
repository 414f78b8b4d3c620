"""The tree-based baselines, and the conversion of scikit-learn's trees to the scorer's layout."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logit
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier

from fraudstream_retrainer.training import xgb
from fraudstream_retrainer.training.baselines.preparation import PreparedData
from fraudstream_retrainer.training.fitted import FittedEstimator
from fraudstream_schemas.columns import Array
from fraudstream_scorer.inference.ensembles import Boosted, Forest, smoothed_logit
from fraudstream_scorer.inference.serialization import deserialize
from fraudstream_scorer.inference.trees import LEAF, Trees


def xgboost_trees(data: PreparedData, trees: int, rate: float, depth: int) -> FittedEstimator:
    booster = xgb.train_booster({"learning_rate": rate, "max_depth": depth}, trees, (data.x, data.y, data.weight))
    predictor, _ = deserialize(xgb.model_json(booster, list(map(str, range(data.x.shape[1])))))
    return FittedEstimator(predictor, lambda matrix: xgb.margins_of(booster, matrix))


def gradient_boosting(data: PreparedData, trees: int, rate: float, depth: int) -> FittedEstimator:
    """Fits histogram gradient boosting. Exact splits are far slower, and without L2 rare frauds make it diverge."""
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
    # scikit-learn has no public view of these trees. If their layout changed, the bundle's check rows would fail.
    nodes = (predictor.nodes for (predictor,) in model._predictors)
    fields = ("left", "right", "feature_idx", "num_threshold", "value", "count")
    grown = (_Tree(each["is_leaf"] > 0, *(each[field] for field in fields)) for each in nodes)
    roots, left, feature, value, cover = _flatten(grown)
    base_margin = float(logit(np.average(data.y, weights=data.weight)))
    flat = Trees(roots, left, feature, value, np.zeros(len(left), np.uint8), cover, base_margin)
    return FittedEstimator(Boosted(flat, data.x.shape[1]), lambda matrix: model.decision_function(matrix.T))


def forest(data: PreparedData, trees: int, depth: int | None, split: int) -> FittedEstimator:
    model = RandomForestClassifier(trees, max_depth=depth, min_samples_split=split, random_state=0, n_jobs=-1)
    model.fit(data.x, data.y, sample_weight=data.weight)
    # Threads would add the trees' votes in any order.
    model.set_params(n_jobs=1)
    grown = (_from_sklearn(member.tree_, member.tree_.value[:, 0, 1]) for member in model.estimators_)
    predictor = Forest(*_flatten(grown)[:4])
    return FittedEstimator(predictor, lambda matrix: smoothed_logit(model.predict_proba(matrix.T)[:, 1].copy()))


def cart(data: PreparedData, depth: int, leaf: int) -> FittedEstimator:
    """Fits one tree. Leaf rates are smoothed by one average row, or pure leaves would tie and fit no budget."""
    model = DecisionTreeClassifier(criterion="entropy", max_depth=depth, min_samples_leaf=leaf, random_state=0)
    tree = model.fit(data.x, data.y, sample_weight=data.weight).tree_
    shares = (tree.value[:, 0, 1] * tree.n_node_samples + tree.value[0, 0, 1]) / (tree.n_node_samples + 1)
    predictor = Forest(*_flatten([_from_sklearn(tree, shares)])[:4])
    return FittedEstimator(predictor, lambda matrix: smoothed_logit(shares[model.apply(matrix.T)]))


class _Tree(NamedTuple):
    """One tree in scikit-learn's layout, where a row goes left if it is at or below the threshold."""

    is_leaf: Array
    left: Array
    right: Array
    feature: Array
    threshold: Array
    value: Array
    cover: Array


def _from_sklearn(tree: Any, shares: Array) -> _Tree:
    children = tree.children_left, tree.children_right
    return _Tree(tree.children_left == LEAF, *children, tree.feature, tree.threshold, shares, tree.n_node_samples)


def _flatten(trees: Iterable[_Tree]) -> tuple[Array, ...]:
    """Returns the roots, left children, features, values and covers, in level order so that siblings are adjacent."""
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
