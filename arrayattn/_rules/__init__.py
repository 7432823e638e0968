"""Tracing a score rule or a state rule, and turning its recording into a formula."""
