"""The ipywidgets that show traces, comparisons and models. Imported on first use."""
