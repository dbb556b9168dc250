"""BEVT pretrains a video transformer to predict the visual tokens of masked patches."""
