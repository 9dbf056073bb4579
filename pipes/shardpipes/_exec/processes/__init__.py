"""The processes behind `MultiProcessingReadingService`, and what passes between them."""
