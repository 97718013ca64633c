"""Reference influence functions for Bregman-score estimators (NumPy and mpmath only).

Usage: python make_influence.py [output.json]

Each case is computed three ways, and nothing is written unless they agree:

1. implicit: -H^{-1} d(grad S)/d(eps), differencing the exact score in 90-digit
   arithmetic. These are the stored values.
2. refit: Newton minimisation of the contaminated score at a tiny eps > 0, then
   (theta_eps - theta) / eps.
3. formula: the corrected closed forms of docs/influence.md, by float64 quadrature.

Methods 1 and 2 use only the definition of the score.
"""

import json
import sys
from pathlib import Path
from typing import NamedTuple

import mpmath as mp
import numpy as np

mp.mp.dps = 90
STEP = mp.mpf("1e-25")  # finite-difference step in theta and in eps
EPS = mp.mpf("1e-20")  # contamination used for the refit
POWER, SPHERICAL = "density_power", "pseudo_spherical"

MODELS = {
    "gaussian_difference": {
        "route": "difference",
        "parameter_names": ["mu1", "mu2", "sigma1", "sigma2"],
        "formula": "f(x) = phi(x; mu1, sigma1) - phi(x; mu2, sigma2)",
        "truth": "p = N(mu1, sigma1^2), q = N(mu2, sigma2^2)",
        "scale_model": False,
    },
    "normalised_tilt": {
        "route": "ratio",
        "parameter_names": ["t"],
        "formula": "r(x) = exp(t x - t^2 / 2); the normaliser is fixed, not refitted to q_eps",
        "truth": "p = N(t, 1), q = N(0, 1)",
        "scale_model": False,
    },
    "gaussian_ratio": {
        "route": "ratio",
        "parameter_names": ["mu", "sigma"],
        "formula": "r(x) = phi(x; mu, sigma) / phi(x; 0, 1)",
        "truth": "p = N(mu, sigma^2), q = N(0, 1)",
        "scale_model": False,
    },
    "exp_quadratic": {
        "route": "ratio",
        "parameter_names": ["t0", "t1", "t2"],
        "formula": "r(x) = exp(t0 + t1 x + t2 x^2)",
        "truth": "p and q are the normals given in the case; r = p / q",
        "scale_model": True,
    },
}

CONVENTIONS = {
    "contamination": "p_eps = (1-eps) p + eps delta(z_p), q_eps = (1-eps) q + eps delta(z_q)",
    "influence": "d theta_eps / d eps at eps = 0, for the local minimiser through theta",
    "J": "Hessian in theta of the uncontaminated score at theta",
    POWER: "alpha N - (1+alpha) A",
    SPHERICAL: "-A / N^(alpha/(1+alpha)), with no logarithm",
    "difference": "A = E_p[f^alpha] - E_q[f^alpha], N = integral of f^(1+alpha) dx",
    "ratio": "A = E_p[r^alpha], N = E_q[r^(1+alpha)]",
    "p, q": "normal distributions, given by mean and standard deviation",
}


class Case(NamedTuple):
    label: str
    model: str
    score: str
    alpha: float
    p: tuple  # (mean, sd)
    q: tuple
    z_p: float
    z_q: float

    @property
    def route(self):
        return MODELS[self.model]["route"]

    @property
    def id(self):
        return f"{self.model}-{self.score}-alpha{self.alpha:g}-{self.label}"


def all_cases():
    for label, p, q, z in [
        ("paper", (0, 1), (1, 1), (-0.7, 2.3)),
        ("unequal", (-0.3, 0.8), (0.9, 1.5), (1.6, -0.4)),
        ("paper_tail", (0, 1), (1, 1), (5, -4)),
    ]:
        for score in (POWER, SPHERICAL):
            for alpha in (1, 3):
                yield Case(label, "gaussian_difference", score, alpha, p, q, *z)
    for score in (POWER, SPHERICAL):
        for alpha in (0.1, 0.5, 1):
            yield Case("shift", "normalised_tilt", score, alpha, (0.6, 1), (0, 1), 1.7, -0.8)
        yield Case("unequal", "gaussian_ratio", score, 0.5, (0.4, 0.8), (0, 1), 1.7, -0.8)
    for label, p, q, z in [
        ("paper", (0, 1), (1, 1), (-0.7, 2.3)),
        ("unequal", (0.4, 0.8), (0, 1), (1.7, -0.8)),
    ]:
        for alpha in (0.1, 0.5, 1):
            yield Case(label, "exp_quadratic", POWER, alpha, p, q, *z)


# Every function below is exp(c0 + c1 x + c2 x^2), held as the vector (c0, c1, c2).


def log_normal(mu, sd):
    mu, sd = mp.mpf(mu), mp.mpf(sd)
    c0 = -(mu**2) / (2 * sd**2) - mp.log(sd * mp.sqrt(2 * mp.pi))
    return mp.matrix([c0, mu / sd**2, -1 / (2 * sd**2)])


def value(c, x):
    x = mp.mpf(x)
    return mp.exp(c[0] + c[1] * x + c[2] * x**2)


def integral(c):
    return mp.sqrt(-mp.pi / c[2]) * mp.exp(c[0] - c[1] ** 2 / (4 * c[2]))


def true_theta(case):
    (m1, s1), (m2, s2) = case.p, case.q
    if case.model == "exp_quadratic":
        return log_normal(m1, s1) - log_normal(m2, s2)
    return mp.matrix(
        {
            "gaussian_difference": [m1, m2, s1, s2],
            "normalised_tilt": [m1],
            "gaussian_ratio": [m1, s1],
        }[case.model]
    )


def log_ratio(model, t):
    if model == "normalised_tilt":
        return mp.matrix([-(t[0] ** 2) / 2, t[0], 0])
    if model == "gaussian_ratio":
        return log_normal(t[0], t[1]) - log_normal(0, 1)
    return t


def exact_score(case, t, eps):
    """The population score under contamination eps, in closed form."""
    p, q, alpha = log_normal(*case.p), log_normal(*case.q), mp.mpf(case.alpha)
    if case.route == "difference":
        g1, g2 = log_normal(t[0], t[2]), log_normal(t[1], t[3])

        def moment(k, weight):
            return mp.fsum(
                (-1) ** j * mp.binomial(k, j) * integral((k - j) * g1 + j * g2 + weight)
                for j in range(k + 1)
            )

        def point(z):
            return (value(g1, z) - value(g2, z)) ** case.alpha

        clean = moment(case.alpha, p) - moment(case.alpha, q)
        a = (1 - eps) * clean + eps * (point(case.z_p) - point(case.z_q))
        n = moment(case.alpha + 1, mp.zeros(3, 1))
    else:
        r = log_ratio(case.model, t)
        a = (1 - eps) * integral(alpha * r + p) + eps * value(alpha * r, case.z_p)
        n = (1 - eps) * integral((1 + alpha) * r + q) + eps * value((1 + alpha) * r, case.z_q)
    if case.score == POWER:
        return alpha * n - (1 + alpha) * a
    return -a / n ** (alpha / (1 + alpha))


def central_differences(fun, t):
    steps = STEP * mp.eye(len(t))
    return [(fun(t + steps[:, i]) - fun(t - steps[:, i])) / (2 * STEP) for i in range(len(t))]


def gradient(case, t, eps):
    return mp.matrix(central_differences(lambda u: exact_score(case, u, eps), t))


def hessian(case, t, eps):
    rows = central_differences(lambda u: gradient(case, u, eps), t)
    return mp.matrix([list(row) for row in rows])


def by_implicit_differentiation(case):
    t = true_theta(case)
    assert mp.norm(gradient(case, t, 0)) < 1e-45, "the truth is not stationary"
    h = hessian(case, t, 0)
    mixed = (gradient(case, t, STEP) - gradient(case, t, -STEP)) / (2 * STEP)
    return to_numpy(-mp.lu_solve(h, mixed)).ravel(), to_numpy(h)


def by_refitting(case):
    start = t = true_theta(case)
    for _ in range(10):
        h = hessian(case, t, EPS)
        step = mp.lu_solve(h, gradient(case, t, EPS))
        t = t - step
        if mp.norm(step) < 1e-45:
            assert np.linalg.eigvalsh(to_numpy(h)).min() > 0, "not a minimum"
            return to_numpy((t - start) / EPS).ravel()
    raise RuntimeError(f"Newton's method did not converge for {case.id}")


def to_numpy(matrix):
    return np.array(matrix.tolist(), dtype=float)


def normal_pdf(x, mu, sd):
    return np.exp(-0.5 * ((x - mu) / sd) ** 2) / (sd * np.sqrt(2 * np.pi))


def model_and_gradient(model, t, x):
    """Values, shape (n,), and gradients in theta, shape (k, n)."""
    if model == "gaussian_difference":
        u, v = (x - t[0]) / t[2], (x - t[1]) / t[3]
        g1, g2 = normal_pdf(x, t[0], t[2]), normal_pdf(x, t[1], t[3])
        a, b = g1 / t[2], -g2 / t[3]
        return g1 - g2, np.array([a * u, b * v, a * (u**2 - 1), b * (v**2 - 1)])
    if model == "normalised_tilt":
        r, d_log = np.exp(t[0] * x - t[0] ** 2 / 2), [x - t[0]]
    elif model == "gaussian_ratio":
        u = (x - t[0]) / t[1]
        r, d_log = np.exp((x**2 - u**2) / 2) / t[1], [u / t[1], (u**2 - 1) / t[1]]
    else:
        r, d_log = np.exp(t[0] + t[1] * x + t[2] * x**2), [x**0, x, x**2]
    return r, r * np.array(d_log)


def by_formula(case):
    t, alpha = to_numpy(true_theta(case)).ravel(), case.alpha
    x, dx = np.linspace(-20, 20, 4001, retstep=True)
    weight = dx * normal_pdf(x, *case.q) if case.route == "ratio" else dx
    g, dg = model_and_gradient(case.model, t, x)
    n = np.sum(weight * g ** (1 + alpha))
    b = dg @ (weight * g**alpha)
    k = (dg * weight * g ** (alpha - 1)) @ dg.T
    gz, dgz = model_and_gradient(case.model, t, np.array([case.z_p, case.z_q], dtype=float))
    u, factor = gz ** (alpha - 1) * dgz, alpha * (1 + alpha)
    if case.score == SPHERICAL:
        u = u - np.outer(b / n, gz**alpha)
        k = k - np.outer(b, b) / n
        factor = alpha * n ** (-alpha / (1 + alpha))
    if case.route == "ratio":
        rhs = u[:, 0] - gz[1] * u[:, 1]
    else:
        rhs = u[:, 0] - u[:, 1] - (b if case.score == POWER else 0)
    return np.linalg.solve(k, rhs), factor * k


def relative_error(estimate, reference):
    return float(np.linalg.norm(estimate - reference) / np.linalg.norm(reference))


def rounded(array):
    """Round to 15 digits, and clear differencing noise from entries that are exactly 0."""
    return np.vectorize(lambda v: float(f"{v:.15g}") if abs(v) > 1e-30 else 0.0)(array).tolist()


def main(path):
    records = []
    for case in all_cases():
        influence, j = by_implicit_differentiation(case)
        formula, formula_j = by_formula(case)
        errors = (
            relative_error(by_refitting(case), influence),
            relative_error(formula, influence),
            relative_error(formula_j, j),
        )
        report = "refit {:.0e}  formula {:.0e}  J {:.0e}".format(*errors)
        print(f"{case.id:58} cond(J) {np.linalg.cond(j):9.4g}  {report}")
        if not all(error < 1e-9 for error in errors):
            raise RuntimeError(f"the methods disagree for {case.id}")
        records.append(
            {
                "id": case.id,
                "route": case.route,
                "score": case.score,
                "alpha": case.alpha,
                "model": case.model,
                "parameter_names": MODELS[case.model]["parameter_names"],
                "theta": rounded(to_numpy(true_theta(case)).ravel()),
                "p": dict(zip(("mean", "sd"), map(float, case.p))),
                "q": dict(zip(("mean", "sd"), map(float, case.q))),
                "z_p": float(case.z_p),
                "z_q": float(case.z_q),
                "influence": rounded(influence),
                "J": rounded(j),
            }
        )
    document = {"conventions": CONVENTIONS, "models": MODELS, "cases": records}
    path.write_text(json.dumps(document, indent=1) + "\n")


if __name__ == "__main__":
    default = Path(__file__).with_name("influence.json")
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else default)
