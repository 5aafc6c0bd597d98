"""Methods that train inside the backbone, on images: a file for each, and the parts that they share."""
