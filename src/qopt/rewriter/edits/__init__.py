"""Changes that the user asks for, which alter what goes into or comes out of the model."""
