"""What the derivative of a fit tells: influence, robustness and uncertainty."""
