"""How two tables differ, in words."""
