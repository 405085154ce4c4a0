"""The JCaS paper's unary: kernel SVMs on the visual words around each superpixel."""
