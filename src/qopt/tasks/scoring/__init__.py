"""Score predictions against labels, or against the float model's predictions."""
