"""All that exists for the sake of JAX and XLA. It imports nothing else of jaxbreg."""
