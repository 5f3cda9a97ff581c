"""Measuring, shared by `numbakern bench`, `make demo` and the scripts in bench/. Internal."""
