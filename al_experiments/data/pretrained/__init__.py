"""Features of images and text from a pretrained model, cached by their content."""
