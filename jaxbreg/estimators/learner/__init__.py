"""The default model: a log-ratio that is a sum of terms, each added only on good evidence."""
