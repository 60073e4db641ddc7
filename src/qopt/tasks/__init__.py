"""Judge a model by its outputs: by the score on its task, or by their noise."""
