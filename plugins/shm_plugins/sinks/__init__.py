"""Sinks: where results are written."""
