"""Networks on Keras: the adapter, the transformer's layers and the parity check."""
