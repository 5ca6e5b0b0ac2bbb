"""This project beside its peers, at the real size. docs/performance.md has the method."""
