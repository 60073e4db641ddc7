"""`convert`: rewrite, quantize, analyze and export in one go."""
