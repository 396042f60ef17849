"""Transforms rewrite the description: Model -> Model. No weights are read here."""
