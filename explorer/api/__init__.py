"""The objects that users hold. They join the layers and add no logic."""
