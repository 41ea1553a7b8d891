"""The counts of a run, where hosts see them in `optimizer.state` and where a step reads them."""
