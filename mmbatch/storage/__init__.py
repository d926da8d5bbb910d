"""Reading and writing files: images, text, the image cache and atomic writes."""
