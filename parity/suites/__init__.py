"""The pytest suites. Each runs on every declared port."""
