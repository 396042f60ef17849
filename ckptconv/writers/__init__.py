"""Writers lay files out: Model -> FilePlans. No byte moves here."""
