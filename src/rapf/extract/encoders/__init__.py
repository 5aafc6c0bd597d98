"""Image and text models, a file for each library."""
