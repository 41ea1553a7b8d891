"""The chain as torch operations, on any device, for whatever the kernels cannot take."""
