"""Simulated rigs for the demo, the tests and the benchmarks."""
