"""The JCaS random field, which maps logits to labels."""
