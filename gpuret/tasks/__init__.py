"""The questions that people bring to a collection: copies, places, classes, outliers and groups."""
