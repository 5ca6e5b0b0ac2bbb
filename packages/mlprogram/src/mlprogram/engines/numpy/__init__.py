"""The reference engine, on which the other portable engines build."""
