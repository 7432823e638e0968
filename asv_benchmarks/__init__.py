"""The asv suite, and the reports that are made from it."""
