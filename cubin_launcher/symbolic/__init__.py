"""Expressions over a call's sizes and numbers, guards on them, and a search over guards."""
