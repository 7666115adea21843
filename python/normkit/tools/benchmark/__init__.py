"""What `normkit bench` runs: measurements on a CPU or an NPU, and the simulator's model."""
