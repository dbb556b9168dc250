"""The frozen image encoder, and the engines that run it."""
