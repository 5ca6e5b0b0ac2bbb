"""Proofreading and chat, from a bundle. It takes every size from there, and needs no torch."""
