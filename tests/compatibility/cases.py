"""The objects that the fixtures hold, and the results that are recorded for each.

This module uses only the public API of 0.1.0, so it runs on that release and on this checkout.
The pickles refer to its functions by name: do not rename or move the first four.
"""

import inspect

import numpy as np
import torch
from scipy import sparse

import fysolve as fy
import fysolve.torch as fyt
from fysolve.sklearn import FYClassifier, FYStructuredEstimator


def select_top_k(scores, k=2):
    ranks = np.argsort(np.argsort(-scores, axis=-1), axis=-1)
    return ranks < np.expand_dims(k, -1)


def compute_quartic(mu):
    return np.sum(mu**4 / 4 + mu**2 / 2)


def compute_quartic_gradient(mu):
    return mu**3 + mu


def compute_quartic_hessian(mu):
    return 3 * mu**2 + 1


def draw_normal(*shape):
    # RandomState, because NumPy keeps its stream fixed across releases.
    return np.random.RandomState(sum(shape)).standard_normal(shape)


def make_oracles():
    """Map a case name to an oracle and a batch of scores for it."""
    vectors, matrices = draw_normal(2, 4), draw_normal(2, 4, 4)
    chain_scores = draw_normal(2, 4, 3), draw_normal(3, 3)
    rows = np.array([[3, 2, 2, 1], [1, 1, 0, 1]])
    return {
        "Simplex": (fy.Simplex(), vectors),
        "OrderSimplex": (fy.OrderSimplex(), vectors),
        "Cube": (fy.Cube(), vectors),
        "Cube-bounds": (fy.Cube([-1, 0, 0, 0.5], 2), vectors),
        "Budget": (fy.Budget(1, 2), vectors),
        "Knapsack": (fy.Knapsack([3, 2, 2, 1], 4), vectors),
        "Permutahedron": (fy.Permutahedron(), vectors),
        "Permutahedron-weights": (fy.Permutahedron([1, 0.5, 0.5, 0]), vectors),
        "Hull": (fy.Hull([[1, 0, 0, 0], [0, 1, 1, 0], [0.5, 0, 1, 1]]), vectors),
        "Path": (fy.Path([(0, 1), (1, 2), (0, 2), (0, 1)], 0, 2), vectors),
        "Chain": (fy.Chain(), chain_scores),
        "Chain-lengths": (fy.Chain(lengths=[4, 2]), chain_scores),
        "Chain-mask": (fy.Chain(mask=np.array([[1, 0, 1, 1], [0, 1, 1, 0]], bool)), chain_scores),
        "Birkhoff": (fy.Birkhoff(), matrices),
        "Birkhoff-lengths": (fy.Birkhoff(lengths=[[4, 4], [2, 3]]), matrices),
        "Birkhoff-partial": (fy.Birkhoff(partial=True), matrices),
        "Tree": (fy.Tree(), matrices),
        "Tree-lengths": (fy.Tree(lengths=[4, 3]), matrices),
        "Tree-projective": (fy.Tree(projective=True), matrices),
        "Tree-multiple-roots": (fy.Tree(single_root=False), matrices),
        "Alignment": (fy.Alignment(), matrices),
        "Alignment-lengths": (fy.Alignment(lengths=[[4, 4], [2, 3]]), matrices),
        "LinearProgram": (fy.LinearProgram((rows, -np.inf, [4, 2])), vectors),
        "LinearProgram-bounds": (fy.LinearProgram(None, bounds=(0, [1, 1, 2, 2])), vectors),
        "LinearProgram-integer": (
            fy.LinearProgram((sparse.csr_array(rows), -np.inf, [4, 2]), (0, 1), integrality=1),
            vectors,
        ),
        "Oracle": (fy.Oracle(select_top_k, 1), vectors),
        "Oracle-vectorized-args": (fy.Oracle(select_top_k, 1, True, args=([1, 3],)), vectors),
    }


def make_regularizers():
    quartic = compute_quartic, compute_quartic_gradient
    return {
        "Zero": fy.Zero(),
        "SquaredL2": fy.SquaredL2(2.0),
        "Shannon": fy.Shannon(0.5),
        "Tsallis": fy.Tsallis(1.5, 2.0),
        "Tsallis-3": fy.Tsallis(3.0),
        "BinaryEntropy": fy.BinaryEntropy(0.5),
        "Norm": fy.Norm(1.5, 2.0),
        "Gibbs": fy.Gibbs(0.5),
        "Regularizer": fy.Regularizer(*quartic),
        "Regularizer-hessian": fy.Regularizer(*quartic, compute_quartic_hessian, 2.0),
    }


def make_estimators():
    """Map a case name to an unfitted estimator, `X` and `y`."""
    X, scores = draw_normal(12, 3), draw_normal(12, 3) @ draw_normal(3, 4)
    labels, proportions = np.arange(12) % 3, fy.softmax(scores)
    sequences = [draw_normal(length, 3) for length in (2, 5, 3, 4)]
    tags = [sequence.argmax(axis=1) for sequence in sequences]
    arcs = draw_normal(6, 3, 3, 2)
    heads = fy.Tree()(arcs.sum(axis=-1)).argmax(axis=-1)
    structured = FYStructuredEstimator
    return {
        "classifier": (FYClassifier(), X, np.array(["a", "b", "c"])[labels]),
        "classifier-binary": (FYClassifier(fy.Shannon(), class_weight="balanced"), X, labels > 0),
        "classifier-proportions": (FYClassifier(fy.Tsallis(1.5), C=2.0), X, proportions),
        "classifier-hinge": (
            FYClassifier(fy.Zero(), cost="hamming", fit_intercept=False),
            X,
            labels,
        ),
        "labels-Simplex": (structured(fy.Simplex(), n_labels=4), X, labels),
        "labels-OrderSimplex": (structured(fy.OrderSimplex()), X, labels),
        "labels-Birkhoff": (structured(fy.Birkhoff()), X, scores.argsort(axis=1)),
        "labels-Tree": (structured(fy.Tree(), fy.Gibbs()), arcs, heads),
        "labels-Chain": (
            structured(fy.Chain(), cost="hamming"),
            X.reshape(3, 4, 3),
            labels.reshape(3, 4),
        ),
        "labels-Chain-ragged": (structured(fy.Chain(), fy.Gibbs()), sequences, tags),
        "binary-Cube": (structured(fy.Cube(), fit_intercept=False), X, scores > 0),
        "binary-function": (structured(select_top_k), X, select_top_k(scores)),
        "vertices-Permutahedron": (structured(fy.Permutahedron()), X, fy.Permutahedron()(scores)),
        "points-Simplex": (structured(fy.Simplex(), fy.Shannon()), X, proportions),
    }


def make_modules():
    """Map a case name to a PyTorch module and the arguments of its `forward`."""
    x, labels = torch.tensor(draw_normal(4, 3)), torch.tensor([0, 2, 1, 1])
    weight, alphas = torch.rand(3), 1.2 + torch.rand(4, 1)
    emissions = torch.tensor(draw_normal(2, 4, 3))
    tags, mask = (
        torch.tensor([[0, 1, 2, 2], [1, 2, 0, 0]]),
        torch.arange(4) < torch.tensor([[4], [2]]),
    )
    allowed = fyt.bio_allowed(["O", "B", "I"])
    cases = {
        "Sparsemax": (fyt.Sparsemax(dim=0), x),
        "Entmax": (fyt.Entmax(1.25, dim=0), x),
        "Entmax-buffer": (fyt.Entmax(alphas), x),
        "Entmax-parameter": (fyt.Entmax(torch.nn.Parameter(alphas.clone())), x),
        "EntmaxLoss": (fyt.EntmaxLoss(), x, labels),
        "EntmaxLoss-options": (fyt.EntmaxLoss(1.25, weight, 2, "sum"), x, labels),
        "EntmaxLoss-buffer": (fyt.EntmaxLoss(alphas[0, 0].clone()), x, labels),
        "SparsemaxLoss": (fyt.SparsemaxLoss(weight, 0, "none"), x, labels),
        "Predict": (fyt.Predict(fy.Budget(1, 2), fy.Tsallis(1.5)), x),
        "Predict-function": (fyt.Predict(select_top_k), x[0]),
        "FYLoss": (fyt.FYLoss(fy.Simplex(), fy.Shannon(), "sum", "hamming"), x, labels),
        "CRF": (fyt.CRF(3), emissions, tags, mask),
        "CRF-options": (fyt.CRF(3, fy.SquaredL2(), allowed, "hamming"), emissions, tags, mask),
    }
    return {name: (module.double(), inputs) for name, (module, *inputs) in cases.items()}


def evaluate_oracle(oracle, theta):
    vertex = oracle(theta)
    return {
        "vertex": vertex,
        "prediction": fy.predict(theta, oracle),
        "loss": fy.fy_loss(theta, vertex, oracle),
    }


def evaluate_regularizer(omega):
    theta, oracle = draw_normal(2, 4), fy.Simplex()
    return {
        "prediction": fy.predict(theta, oracle, omega),
        "loss": fy.fy_loss(theta, [0, 3], oracle, omega),
    }


def evaluate_estimator(estimator, X, y):
    methods = "decision_function", "predict", "predict_proba", "predict_marginals"
    results = {name: getattr(estimator, name)(X) for name in methods if hasattr(estimator, name)}
    return {**results, "score": estimator.score(X, y)}


def evaluate_module(module, inputs):
    scores = inputs[0].clone().requires_grad_()
    output = module(scores, *inputs[1:])
    gradients = torch.autograd.grad(output.square().sum(), [scores, *module.parameters()])
    results = {"output": output, **{f"gradient {i}": g for i, g in enumerate(gradients)}}
    if isinstance(module, fyt.CRF):
        results["marginals"] = module.marginals(scores, inputs[2])
        results["decode"] = module.decode(scores, inputs[2])
    return {name: tensor.detach().numpy() for name, tensor in results.items()}


def describe_parameters(function):
    """List the name, kind and `repr` of the default (None if required) of each parameter."""
    if inspect.isclass(function) and inspect.isfunction(function.__init__):
        function = function.__init__  # a polytope's `__new__` takes any arguments
    return [
        [name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for name, p in inspect.signature(function).parameters.items()
        if name != "self"
    ]
