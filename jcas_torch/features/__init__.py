"""Image features: colours, filter responses, visual words, backbone patches and superpixels."""
