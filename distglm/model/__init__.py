"""Formulas, designs, fits, hypotheses and corrections: labels in, labels out."""
