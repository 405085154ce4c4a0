"""Learning the field's weights with a structured SVM."""
