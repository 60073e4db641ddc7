"""Work out a model's head from its graph. Node and tensor names play no part."""
