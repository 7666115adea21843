"""The command line, cases, benchmarks, the recorded simulator and the virtual NPU. No step runs on these."""
