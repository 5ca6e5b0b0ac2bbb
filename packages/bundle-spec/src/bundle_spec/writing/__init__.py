"""Making and changing a bundle on disk. Every change is whole or absent."""
