"""Results as pictures: the gallery of hits, and plots."""
