"""Read labels as users have them, and match them to images and to a model's classes."""
