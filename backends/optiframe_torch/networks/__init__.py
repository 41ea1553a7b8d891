"""Networks on torch: the adapter, the transformer's layers and the parity check."""
