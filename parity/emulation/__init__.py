"""Running a port on a device that lacks some of its operators."""
