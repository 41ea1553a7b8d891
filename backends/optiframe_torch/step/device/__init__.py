"""The step on a device, where Python must not wait for a result."""
