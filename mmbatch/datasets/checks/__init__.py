"""What can be known of annotations without reading a pixel."""
