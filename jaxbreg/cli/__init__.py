"""The `jaxbreg` command. It imports any room, and alone prints and sets JAX's options."""
