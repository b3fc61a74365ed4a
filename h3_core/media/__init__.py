"""Reading images, video and audio files, and writing clips. It runs in the caller."""
