"""Levels as text, pictures and pages."""
