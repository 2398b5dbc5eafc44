"""What `explorer binder` does: a folder that Binder can build, and the link that launches it."""
