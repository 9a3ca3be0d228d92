"""Throughput benchmarks on random weights of real models' shapes, with baselines and roofline bounds."""
