"""Networks on JAX: the adapter, the transformer's layers and the parity check."""
