"""The user's names for objects and places."""
