"""What every vendor's export needs: a float model, its quantizer's choices, data, and a folder."""
