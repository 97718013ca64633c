"""The command line and what it runs. This layer owns printing, files and JAX settings."""
