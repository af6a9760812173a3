"""Run the port against a recording: isolated, and freely."""
