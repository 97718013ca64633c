"""The commands that work on files of tables."""
