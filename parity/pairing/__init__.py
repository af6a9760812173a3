"""Find which reference call, tensor and weight each of the port's stands for."""
