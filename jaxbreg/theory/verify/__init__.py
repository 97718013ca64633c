"""The paper's claims, checked numerically. It imports the engine."""
