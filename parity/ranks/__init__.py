"""Run a port on several processes, and compare it with its reference on one."""
