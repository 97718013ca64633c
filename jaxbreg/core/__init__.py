"""The pure layer: samples, scores, models, solvers and fits. Imports only jax, optax and numpy."""
