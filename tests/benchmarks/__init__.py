"""Benchmarks. They are programs, not tests: see docs/benchmarks.md."""
