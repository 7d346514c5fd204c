"""All of the code that touches TensorFlow."""
