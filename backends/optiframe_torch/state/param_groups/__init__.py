"""What hosts and schedulers write into `param_groups`."""
