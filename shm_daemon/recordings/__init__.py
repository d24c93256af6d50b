"""Readers for the files that acquisition software writes, and our own writer."""
