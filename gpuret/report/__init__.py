"""Results as files and pictures: tables, pages of thumbnails, and plots."""
